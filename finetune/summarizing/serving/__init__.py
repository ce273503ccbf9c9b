"""Implements `gapsum serve`: an HTTP server in front of replicas of the model on Ray Serve."""
