"""Stores and merges sorted runs, with which duplicates are found in a corpus that does not fit in memory.

A run is a file of (key, value) pairs of 64-bit numbers. It is sorted by key, and has each key once.
"""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from gapsum.io import storage
from gapsum.text.sketches import Hashes

_PAIR_BYTES = 16
# A merge reads this many pairs from a run at once.
BLOCK_PAIRS = 16_384


def no_pairs() -> Hashes:
    """Return an empty array of pairs."""
    return np.empty((0, 2), np.uint64)


def as_bytes(pairs: Hashes) -> bytes:
    """Return pairs in their stored form."""
    return pairs.astype("<u8").tobytes()


def lowest_values(pairs: Hashes) -> tuple[Hashes, Hashes]:
    """Return a run that has each key with its lowest value, and the pairs that were left out.

    Each pair that was left out is returned as (its value, the lowest value of its key).
    """
    pairs = pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))]
    is_first = np.ones(len(pairs), bool)
    is_first[1:] = pairs[1:, 0] != pairs[:-1, 0]
    lowest = pairs[is_first, 1][is_first.cumsum() - 1]
    return pairs[is_first], np.column_stack([pairs[~is_first, 1], lowest[~is_first]])


def merge(paths: Sequence[str]) -> Iterator[tuple[Hashes, Hashes]]:
    """Yield the `lowest_values` of all these runs, one range of keys after another, in constant memory."""
    readers = [_RunReader(path) for path in paths]
    while any(len(reader.buffer) or reader.has_unread_pairs for reader in readers):
        for reader in readers:
            reader.refill()
        # No run has an unread key up to this one.
        last_keys = [reader.buffer[-1, 0] for reader in readers if reader.has_unread_pairs]
        last_safe_key = min(last_keys, default=np.uint64(2**64 - 1))
        yield lowest_values(np.concatenate([reader.take_up_to(last_safe_key) for reader in readers]))


def pairs_between(path: str, low: int, high: int) -> Hashes:
    """Return a run's pairs with low <= key < high, which a binary search in the file finds."""

    def key_at(index: int) -> int:
        return int(_read_pairs(path, index, index + 1)[0, 0])

    indexes = range(storage.size(path) // _PAIR_BYTES)
    start = bisect.bisect_left(indexes, low, key=key_at)
    end = bisect.bisect_left(indexes, high, key=key_at)
    return _read_pairs(path, start, end)


class _RunReader:
    """Reads a run block by block into `buffer`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._pair_count = storage.size(path) // _PAIR_BYTES
        self._position = 0
        self.buffer = no_pairs()

    @property
    def has_unread_pairs(self) -> bool:
        """Return whether the file has pairs that have not yet been in the buffer."""
        return self._position < self._pair_count

    def refill(self) -> None:
        """Read another block if less than half a block is left."""
        if len(self.buffer) < BLOCK_PAIRS / 2 and self.has_unread_pairs:
            end = min(self._position + BLOCK_PAIRS, self._pair_count)
            self.buffer = np.concatenate([self.buffer, _read_pairs(self._path, self._position, end)])
            self._position = end

    def take_up_to(self, key: np.uint64) -> Hashes:
        """Remove the pairs up to and including `key` from the buffer, and return them."""
        count = self.buffer[:, 0].searchsorted(key, "right")
        taken, self.buffer = self.buffer[:count], self.buffer[count:]
        return taken


def _read_pairs(path: str, start: int, end: int) -> Hashes:
    """Return the pairs of a run from number `start` up to `end`."""
    return np.frombuffer(storage.read_bytes(path, start * _PAIR_BYTES, end * _PAIR_BYTES), "<u8").reshape(-1, 2)
