"""Reads and writes files and folders, on a disk or an object store, and declares every stored format."""
