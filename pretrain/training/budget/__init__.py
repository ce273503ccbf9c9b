"""Recommends a pretraining run for `gapsum plan --hours`. docs/reference/planning.md explains the method."""
