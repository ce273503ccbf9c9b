"""`gapsum sweep`: many runs of `gapsum finetune`, planned as cells and gathered into one report."""
