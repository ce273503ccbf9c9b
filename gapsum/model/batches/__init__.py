"""The forms in which examples reach a model: token ids, packed batches, fixed shapes and chunks."""
