"""Splits text into sentences and words, hashes it, and computes ROUGE."""
