"""Choosing gap sentences, and masking them."""
