"""Searches for the best outputs of an encoder-decoder: greedy, with beams, or for several candidates."""
