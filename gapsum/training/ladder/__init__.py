"""Reads the small runs of the recipe `ladder`, and fits the scaling laws that `plan` and `report` use."""
