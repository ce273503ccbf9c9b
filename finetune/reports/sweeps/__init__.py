"""Reads a sweep's folder, and works out its results: the chosen grid points, the table and the verdict."""
