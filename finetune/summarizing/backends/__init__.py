"""Has one `Backend` for each kind of model that can summarize. `summarizer.create_backend` chooses among them."""
