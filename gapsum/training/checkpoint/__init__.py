"""Saves and loads checkpoints that any number of ranks, in any ZeRO stage, can continue from, and exports them."""
