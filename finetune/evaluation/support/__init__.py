"""This package scores how well a document supports its summary."""
