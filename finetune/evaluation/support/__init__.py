"""Whether a document supports its summary."""
