"""Resumable work on Ray actors."""
