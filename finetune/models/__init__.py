"""Turns documents into summaries with a loaded model.

`generation.generate_summaries` fits each document into the model's window, tokenizes it, runs the beam
search of `gapsum.model.search`, and decodes the tokens into a `Summary`. `decoding` decides the search's options.
"""
