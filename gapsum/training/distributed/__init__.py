"""Ranks: how they start, and what they tell each other."""
