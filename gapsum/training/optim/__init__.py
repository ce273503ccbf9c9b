"""Optimizers on a rank's slices, and schedules."""
