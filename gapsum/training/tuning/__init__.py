"""Fits a run to its hardware."""
