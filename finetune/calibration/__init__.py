"""`gapsum calibrate`: teaches a fine-tuned model to prefer the better of its own summaries."""
