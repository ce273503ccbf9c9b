"""Runs a trained model for users: `Summarizer`, and the commands `summarize`, `export` and `serve`.

With an encoder-decoder, `gapsum summarize` takes a document along this path:

1. `batch.command` reads it as a row.
2. `summarizer.create_backend` picks the `Backend` for MODEL, which is in `backends.seq2seq`.
3. `finetune.models.generation` tokenizes the document, and batches it with others.
4. `gapsum.model.search.beams` generates the tokens.
5. `tokenizer.model_tokenizer` decodes them, and the text goes into the row as `prediction`.
"""
