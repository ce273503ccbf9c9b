"""Engines turn micro-batches into optimizer steps, in plain PyTorch or under ZeRO. Start with `engine.py`."""
