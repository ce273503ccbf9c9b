"""What is particular to a branch of a pretraining run. `gapsum/training/branching/` has the rest."""
