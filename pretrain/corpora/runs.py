"""Files of (key, value) pairs in the order of their keys, each key once. They merge in constant memory."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from gapsum.io import storage
from gapsum.text.sketches import Hashes

_PAIR_BYTES = 16
# Read from each file at once.
BLOCK_PAIRS = 16_384


def as_bytes(pairs: Hashes) -> bytes:
    return pairs.astype("<u8").tobytes()


def _read(path: str, start: int, end: int) -> Hashes:
    return np.frombuffer(storage.read_bytes(path, start * _PAIR_BYTES, end * _PAIR_BYTES), "<u8").reshape(-1, 2)


def lowest_values(pairs: Hashes) -> tuple[Hashes, Hashes]:
    """Of pairs [n, 2], each key with its lowest value, in order; and for each other pair, (its value, that lowest)."""
    pairs = pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))]
    first = np.ones(len(pairs), bool)
    first[1:] = pairs[1:, 0] != pairs[:-1, 0]
    lowest = pairs[first, 1][first.cumsum() - 1]
    return pairs[first], np.column_stack([pairs[~first, 1], lowest[~first]])


def merged(paths: Sequence[str]) -> Iterator[tuple[Hashes, Hashes]]:
    """`lowest_values` of all the files, one range of keys after another."""
    sizes = [storage.size(path) // _PAIR_BYTES for path in paths]
    read, held = [0] * len(paths), [np.empty((0, 2), np.uint64)] * len(paths)
    while any(map(len, held)) or read != sizes:
        for number, path in enumerate(paths):
            if len(held[number]) < BLOCK_PAIRS / 2 and read[number] < sizes[number]:
                end = min(read[number] + BLOCK_PAIRS, sizes[number])
                held[number], read[number] = np.concatenate([held[number], _read(path, read[number], end)]), end
        # No file has an unread key up to this one.
        bounds = [pairs[-1, 0] for pairs, done, size in zip(held, read, sizes, strict=True) if done < size]
        ends = [pairs[:, 0].searchsorted(min(bounds), "right") if bounds else len(pairs) for pairs in held]
        yield lowest_values(np.concatenate([pairs[:end] for pairs, end in zip(held, ends, strict=True)]))
        held = [pairs[end:] for pairs, end in zip(held, ends, strict=True)]


def pairs_between(path: str, low: int, high: int) -> Hashes:
    """Those with low <= key < high."""
    places = range(storage.size(path) // _PAIR_BYTES)
    start, end = (
        bisect.bisect_left(places, it, key=lambda at: int(_read(path, at, at + 1)[0, 0])) for it in (low, high)
    )
    return _read(path, start, end)
