"""`gapsum corpus`, from crawls to a clean corpus without duplicates."""
