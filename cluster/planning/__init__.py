"""`gapsum plan`."""
