"""One class for each kind of model that can summarize. `summarizer.backend_of` chooses among them."""
