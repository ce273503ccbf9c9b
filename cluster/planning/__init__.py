"""Estimates memory, storage and time for `gapsum plan`."""
