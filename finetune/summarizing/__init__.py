"""Summarizing with a trained model."""
