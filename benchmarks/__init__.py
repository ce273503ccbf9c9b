"""Measures gapsum's speed, memory and quality. Each module prints a table, and `make benchmark` runs most of them."""
