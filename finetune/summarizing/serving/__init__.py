"""`gapsum serve`, on Ray Serve."""
