"""Implements `gapsum summarize`, which prints its rows or writes them to a file that it can continue."""
