"""Tables and self-contained HTML pages, for `evaluate`, reports, model cards and human evaluation."""
