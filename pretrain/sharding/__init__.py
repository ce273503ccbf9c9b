"""Implements `gapsum shard`, the Ray job that writes shards, and `gapsum verify`."""
