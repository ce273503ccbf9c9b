"""`gapsum sweep`."""
