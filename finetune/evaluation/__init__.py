"""This package scores summaries: ROUGE, baselines, analyses, fact checking and human evaluation."""
