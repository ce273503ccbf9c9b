"""`gapsum pretrain`."""
