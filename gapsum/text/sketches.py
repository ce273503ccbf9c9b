"""Hashes a document's words and n-grams, for finding duplicates. The hashes are the same on every machine."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gapsum.runtime.seeds import SPLIT_MIX_INCREMENT, mix_bits, split_mix_numbers
from gapsum.text.words import DOTLESS_I

Hashes = NDArray[np.uint64]

# Documents whose 4-grams have a Jaccard similarity of s share a band with probability 1 - (1 - s^ROWS)^BANDS.
GRAM_WORDS, BANDS, ROWS = 4, 24, 6
_NGRAMS_AT_ONCE = 4096
_MULTIPLIERS = split_mix_numbers(BANDS * ROWS, 0)[:, None] | np.uint64(1)


@functools.lru_cache(maxsize=1 << 18)
def _word_hash(word: str) -> bytes:
    # Without the language, a capital "I" may stand for either letter, so copies may differ in the dot.
    return hashlib.blake2b(word.replace(DOTLESS_I, "i").encode(), digest_size=8).digest()


def word_hashes(words: Sequence[str]) -> Hashes:
    """Return a 64-bit hash of each word."""
    return np.frombuffer(b"".join(map(_word_hash, words)), "<u8")


def ngram_hashes(hashes: Hashes, size: int) -> Hashes:
    """Return a hash of each run of `size` words, from the words' hashes. A shorter text counts as one run."""
    count = max(len(hashes) - size + 1, 1)
    ngrams = np.zeros(count, np.uint64)
    for offset in range(min(size, len(hashes))):
        ngrams = ngrams * SPLIT_MIX_INCREMENT + hashes[offset : offset + count]
    return mix_bits(ngrams)


def duplicate_keys(hashes: Hashes, gram_words: int = GRAM_WORDS) -> Hashes:
    """Return 1 + BANDS keys: a hash of all words, and then a hash of each band of the text's MinHash signature.

    Exact copies share the first key, and near copies are likely to share one of the others.
    """
    ngrams = ngram_hashes(hashes, gram_words)
    # Each multiplier permutes the hashes. The signature holds the lowest hash under each permutation.
    blocks = (ngrams[start : start + _NGRAMS_AT_ONCE] for start in range(0, len(ngrams), _NGRAMS_AT_ONCE))
    block_minima = ((_MULTIPLIERS * block).min(axis=1) for block in blocks)
    signature = functools.reduce(np.minimum, block_minima)

    band_keys = np.arange(BANDS, dtype=np.uint64)
    for row in signature.reshape(ROWS, BANDS):
        band_keys = mix_bits(band_keys * SPLIT_MIX_INCREMENT + row)
    exact_key = np.frombuffer(hashlib.blake2b(hashes.tobytes(), digest_size=8).digest(), "<u8")
    return np.concatenate([exact_key, band_keys])
