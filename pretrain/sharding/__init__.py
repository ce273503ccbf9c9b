"""`gapsum shard`, the Ray job that writes shards."""
