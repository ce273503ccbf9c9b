"""Settings, and their flags and config files."""
