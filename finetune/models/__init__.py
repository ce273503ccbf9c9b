"""Turns documents into summaries with a loaded model: text to ids and back, decoding settings, batching."""
