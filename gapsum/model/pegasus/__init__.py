"""gapsum's own PEGASUS, on packed batches."""
