"""Errors, progress, signals, seeds and the machine: what any part may use."""
