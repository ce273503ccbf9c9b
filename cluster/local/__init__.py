"""Runs stages on this machine."""
