"""The shards' format, and reading them."""
