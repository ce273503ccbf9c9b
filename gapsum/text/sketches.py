"""Hashes of a document's words and n-grams. They are the same on every machine."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gapsum.runtime.split_mix import INCREMENT, mixed, random_numbers

Hashes = NDArray[np.uint64]

# Documents whose 4-grams have a Jaccard similarity of s share a band with probability 1 - (1 - s^ROWS)^BANDS.
GRAM_WORDS, BANDS, ROWS = 4, 24, 6
_GRAMS_AT_ONCE = 4096
_MULTIPLIERS = random_numbers(BANDS * ROWS, 0)[:, None] | np.uint64(1)


@functools.lru_cache(maxsize=1 << 18)
def _word_hash(word: str) -> bytes:
    return hashlib.blake2b(word.encode(), digest_size=8).digest()


def word_hashes(words: Sequence[str]) -> Hashes:
    return np.frombuffer(b"".join(map(_word_hash, words)), "<u8")


def ngram_hashes(hashes: Hashes, size: int) -> Hashes:
    """One for each run of `size` words. A shorter text is one run."""
    count = max(len(hashes) - size + 1, 1)
    grams = np.zeros(count, np.uint64)
    for offset in range(min(size, len(hashes))):
        grams = grams * INCREMENT + hashes[offset : offset + count]
    return mixed(grams)


def duplicate_keys(hashes: Hashes, gram_words: int = GRAM_WORDS) -> Hashes:
    """[1 + BANDS]: a hash of all words, then one of each band of the MinHash signature."""
    grams = ngram_hashes(hashes, gram_words)
    parts = (grams[start : start + _GRAMS_AT_ONCE] for start in range(0, len(grams), _GRAMS_AT_ONCE))
    least = functools.reduce(np.minimum, ((_MULTIPLIERS * part).min(axis=1) for part in parts))
    bands = np.arange(BANDS, dtype=np.uint64)
    for row in least.reshape(ROWS, BANDS):
        bands = mixed(bands * INCREMENT + row)
    whole = np.frombuffer(hashlib.blake2b(hashes.tobytes(), digest_size=8).digest(), "<u8")
    return np.concatenate([whole, bands])
