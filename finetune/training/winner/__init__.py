"""Keeps the best model among the cells of a sweep in DATASET/best. Each cell competes as it ends."""
