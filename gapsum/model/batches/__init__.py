"""These modules turn tokenized examples into the micro-batches that a model reads."""
