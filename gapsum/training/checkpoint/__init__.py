"""Checkpoints that any number of ranks can continue from."""
