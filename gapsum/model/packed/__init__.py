"""What gapsum's own families share: networks over batches without padding, and their fast paths."""
