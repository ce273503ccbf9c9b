"""Runs a trained model for users: `Summarizer`, and the commands `summarize`, `export` and `serve`."""
