"""Shards of made-up pages with C4's lengths, in a vocabulary of 96,000 pieces."""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from prose import write_jsonl
from sentencepiece import sentencepiece_model_pb2
from shards import make_shards, small_tokenizer

from gapsum.training.tuning.benchmark import C4_LENGTHS_FILE
from tokenizer import Tokenizer

_PIECES, _PAGES, _SENTENCE_TOKENS = 96_000, 6000, 21


def make(out):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        words = _write_tokenizer(folder)
        corpus = write_jsonl(folder / "pages.jsonl", ({"text": page} for page in _pages(words)))
        make_shards(corpus, folder / "large", out, window=0, strategies=("ind-orig",))


def _write_tokenizer(folder):
    """A small trained vocabulary, filled up with whole words. Returns those."""
    model = sentencepiece_model_pb2.ModelProto.FromString((small_tokenizer(folder) / "spiece.model").read_bytes())
    letters = itertools.product("bcdfghjklmnprstvwz", repeat=4)
    words = ["".join(word) for word in itertools.islice(letters, _PIECES - len(model.pieces))]
    for word in words:
        model.pieces.add(piece=f"▁{word}", score=-1)
    Tokenizer(model.SerializeToString()).save(folder / "large")
    return words


def _pages(words):
    rng = np.random.default_rng(0)
    source, target, count = np.array(json.loads(C4_LENGTHS_FILE.read_text())["cells"]).T
    # The histogram has the upper ends of its bins, after masking. A fifth of the target stayed in the source.
    was_cut = (source == source.max()) | (target == target.max())
    for tokens in rng.choice((source + 0.8 * target - 8) * np.where(was_cut, 1.35, 1), _PAGES, p=count / count.sum()):
        lengths = 1 + rng.gamma(3, (_SENTENCE_TOKENS - 1) / 3, max(round(tokens / _SENTENCE_TOKENS), 1)).astype(int)
        ranks = [(len(words) ** rng.random(max(length - 1, 1))).astype(int) - 1 for length in lengths]
        yield "\n".join(" ".join(words[rank] for rank in sentence) for sentence in ranks)
