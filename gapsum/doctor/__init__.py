"""`gapsum doctor`: whether an allocation is ready to train. Nothing here is public."""
