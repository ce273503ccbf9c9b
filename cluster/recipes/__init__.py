"""Runs recipes, which are chains of commands in TOML files."""
