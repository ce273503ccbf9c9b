"""The kinds of summarizer, as fine-tuning sees them."""
