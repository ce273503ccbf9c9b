"""Holds what the other four packages share, and the command line. Only the names in `__all__` are public."""

from gapsum.runtime.errors import GapsumError

__all__ = ["GapsumError"]
