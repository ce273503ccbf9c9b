"""Handles the files of a model without torch: finds, fetches and hashes them, reads checkpoints, writes the card."""
