"""Runs batches of work on Ray actors, and continues a job where it stopped."""
