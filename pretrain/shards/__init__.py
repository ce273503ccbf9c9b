"""Defines the format of shards, and reads training batches from them."""
