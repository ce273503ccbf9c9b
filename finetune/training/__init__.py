"""`gapsum finetune`."""
