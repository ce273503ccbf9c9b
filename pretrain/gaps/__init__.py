"""Scores sentences, chooses the gap sentences of an example, and masks them."""
