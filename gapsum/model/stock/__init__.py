"""Any other encoder-decoder of transformers, through its own forward pass."""
