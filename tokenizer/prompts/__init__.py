"""Asks a decoder-only model for a summary, and reads its answer.

`template.py` makes the prompt's text, `prompted_tokenizer.py` its ids, and `reasoning.py` cleans the answer.
"""
