"""Turns text into scored windows of tokens."""
