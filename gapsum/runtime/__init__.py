"""Provides what any other part may use: errors, messages and progress, signals, seeds, and the machine's limits."""
