"""Divides a batch among the ranks by the tokens that the manifest lets one expect, so that no rank must ask another.

All arithmetic is on integers: ranks on unlike processors must come to the same cuts.
"""

import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Part of the shards' format. A model sees only an example's beginning, so a tar's plain mean length says too little.
LENGTH_LIMITS = (64, 256, 768, 2048)


def mean_lengths(lengths: Sequence[int]) -> list[int]:
    """The mean of `lengths`, with each cut to each of the limits."""
    return [sum(min(length, limit) for length in lengths) // max(len(lengths), 1) for limit in LENGTH_LIMITS]


def are_mean_lengths(row: Sequence[int]) -> bool:
    return len(row) == len(LENGTH_LIMITS) and min(row) >= 0 and max(row) <= LENGTH_LIMITS[-1]


def expected_lengths(means: NDArray[np.int32], limit: int) -> NDArray[np.int64]:
    """From rows of `mean_lengths`, each row's mean under any other limit."""
    limit = min(max(limit, LENGTH_LIMITS[0]), LENGTH_LIMITS[-1])
    upper = max(bisect.bisect_left(LENGTH_LIMITS, limit), 1)
    (low, high), (below, above) = LENGTH_LIMITS[upper - 1 : upper + 1], means.T[upper - 1 : upper + 1].astype(np.int64)
    return below + (above - below) * (limit - low) // (high - low)


def balanced_share(lengths: Sequence[int], counts: Sequence[int], rank: int, ranks: int) -> range:
    """A rank's places in a batch of `counts[0]` examples of `lengths[0]` tokens, then `counts[1]` of `lengths[1]`, ...

    The tokens are cut into equal parts, and an example goes to the part that holds its middle.
    """
    each = np.repeat(np.maximum(lengths, 1), counts).astype(np.int64)
    twice_the_middles, total = 2 * each.cumsum() - each, int(each.sum())
    start, stop = (ranks * twice_the_middles).searchsorted([2 * total * rank, 2 * total * (rank + 1)], side="right")
    return range(start, stop)
