"""Stages, restarts and status, for every executor."""
