"""From micro-batches to optimizer steps, in plain PyTorch or under ZeRO."""
