"""`gapsum human`: the sheets and the statistics of both papers' human evaluations."""
