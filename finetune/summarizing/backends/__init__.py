"""The kinds of model that can summarize, one a file."""
