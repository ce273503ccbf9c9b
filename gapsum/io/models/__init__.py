"""Handles the files of a model without torch: finds and fetches them, hashes them, and writes the model card."""
