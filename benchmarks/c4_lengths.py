"""Measures the input and target lengths of C4's pages, and rewrites the histogram that speed estimates draw from.

python -m benchmarks.c4_lengths C4_FILE --tokenizer DIR
"""

import argparse
import collections
import json

import numpy as np

from gapsum.records import Document, read_documents
from gapsum.training.tuning.benchmark import C4_LENGTHS_FILE, LENGTH_BIN
from pretrain.gaps.masking import Masker, MaskingObjective
from pretrain.sharding.examples.maker import ExampleMaker
from tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--tokenizer", required=True, help="a vocabulary of 96,000 pieces")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.load(arguments.tokenizer)
    rng = np.random.default_rng(0)
    texts = [item.text for item in read_documents(arguments.corpus) if isinstance(item, Document)]
    maker = ExampleMaker(tokenizer, window=0, language="en", strategies=["ind-orig"], drop_stop_words=False)
    masker = Masker(MaskingObjective(strategy="ind-orig", ratios=(0.45,), kept_share=0.2), tokenizer.word_starts())
    pairs = [masker(example, False, rng).pair for examples in maker.make(texts) for example in examples]
    lengths = np.array([(len(pair.source), len(pair.target)) for pair in pairs])
    rounded_up = (lengths + LENGTH_BIN - 1) // LENGTH_BIN * LENGTH_BIN
    page_counts = collections.Counter(map(tuple, rounded_up.tolist()))
    cells = [[*bin_lengths, pages] for bin_lengths, pages in sorted(page_counts.items())]
    about = f"[most input tokens, most target tokens, pages] for {len(pairs):,} pages of C4 under the large objective"
    C4_LENGTHS_FILE.write_text(json.dumps({"about": about, "cells": cells}) + "\n")


if __name__ == "__main__":
    main()
