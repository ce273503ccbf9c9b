"""Finds and reads labelled rows, which are documents with their summaries, for fine-tuning and for pretraining.

`source` finds the files that an argument means, with `catalog`, `split_files`, `native_formats` and `xlsum`. `rows`
reads one file. `first_rows` reads a few rows without preparing the whole set, which `finetune.data` does.
"""
