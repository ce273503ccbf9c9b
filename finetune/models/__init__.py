"""From documents to summaries with a loaded model: text to ids, the search's settings, batching."""
