"""Chains of commands as TOML files."""
