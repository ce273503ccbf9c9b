"""Optimizers that work on a rank's slices of the weights, and learning rate schedules. Start with `optimizer.py`."""
