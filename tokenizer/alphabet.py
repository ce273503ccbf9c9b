"""Chooses the characters that a vocabulary can spell. All others become the unknown piece."""

import math
import re
import string
from collections.abc import Iterator, Sequence

import numpy as np

from tokenizer.normalization import KEEPS_MEANING, normalizer_of

# Always present, so that markup such as </s> is spelled out even if the corpus never has it.
_ALWAYS = string.ascii_letters + string.digits + string.punctuation
# SentencePiece cannot learn NUL, and skips a whole line for U+2585, its own mark for an unknown character.
_NEVER = "\0\u2585"
_COVERAGE = 0.9995
_LARGEST_SHARE = 0.9  # Of the vocabulary, for the characters that _COVERAGE needs.
_RARE_SHARE = 0.1  # Rarer characters are taken until the alphabet is this share of the vocabulary.
_BATCH = 1000


class Alphabet:
    def __init__(self, passages: Sequence[bytes], normalization: str) -> None:
        self._passages = passages
        self._normalizer = normalizer_of(normalization)
        # Where signs such as ½ are not rewritten, ASCII must not fill the rare share of a small vocabulary.
        self._beside_share = len(_ALWAYS) if normalization == KEEPS_MEANING else 0
        counts = np.zeros(0x110000, np.int64)
        for text in self._normalized():
            found = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
            counts[: len(found)] += found
        counts[[ord(character) for character in " \n" + _NEVER]] = 0
        allowed_unknown = counts.sum() * (1 - _COVERAGE)
        counts[[ord(character) for character in _ALWAYS]] = 0
        codes = np.flatnonzero(counts)
        codes = codes[np.argsort(-counts[codes], kind="stable")]
        self._others = "".join(map(chr, codes))  # The most frequent first.
        unknown_if_cut_here = np.cumsum(counts[codes][::-1])
        self.needed = len(_ALWAYS) + int((unknown_if_cut_here > allowed_unknown).sum())
        self.smallest_vocabulary = math.ceil(self.needed / _LARGEST_SHARE)

    def training_lines(self, vocab_size: int) -> Iterator[bytes]:
        """Blocks of lines whose characters are exactly the alphabet for `vocab_size`.

        SentencePiece's own `required_chars` and `character_coverage` cannot express that.
        """
        kept = max(self.needed, int(vocab_size * _RARE_SHARE) + self._beside_share) - len(_ALWAYS)
        dropped = re.compile(f"[{re.escape(_NEVER + self._others[kept:])}]")
        yield " ".join(_ALWAYS).encode() + b"\n"
        for text in self._normalized():
            yield dropped.sub(" ", text).encode() + b"\n"

    def _normalized(self) -> Iterator[str]:
        for start in range(0, len(self._passages), _BATCH):
            batch = [passage.decode() for passage in self._passages[start : start + _BATCH]]
            yield "\n".join(self._normalizer.normalize(batch))
