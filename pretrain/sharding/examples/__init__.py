"""From text to scored windows of tokens."""
