"""`gapsum sweep`: many runs of `gapsum finetune`, called cells, whose scores are gathered into one report."""
