"""Scores, baselines and analyses."""
