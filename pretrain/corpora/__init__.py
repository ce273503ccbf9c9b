"""Implements `gapsum corpus`, which turns crawls into a clean corpus without duplicates."""
