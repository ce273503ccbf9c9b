"""Sentences, words and ROUGE."""
