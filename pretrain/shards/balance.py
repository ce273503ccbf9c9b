"""Divides a batch among the ranks so that they have equal numbers of tokens, and so that no rank must ask another.

The batch is cut among teams of ranks by the lengths that the manifest lets one expect. Each rank of a team then reads
all of the team's examples, and so knows their true lengths, by which they are dealt out.

All arithmetic is on integers: ranks on unlike processors must come to the same cuts.
"""

import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gapsum.training.costs import TEAM_EXAMPLES

# Part of the shards' format. A model sees only an example's beginning, so a tar's plain mean length says too little.
LENGTH_LIMITS = (64, 256, 768, 2048)


def mean_lengths(lengths: Sequence[int]) -> list[int]:
    """The mean of `lengths`, with each cut to each of the limits."""
    cut = np.minimum.outer(LENGTH_LIMITS, np.array(lengths, np.int64))
    return (cut.sum(1) // max(len(lengths), 1)).tolist()


def are_mean_lengths(row: Sequence[int]) -> bool:
    return len(row) == len(LENGTH_LIMITS) and min(row) >= 0 and max(row) <= LENGTH_LIMITS[-1]


def expected_lengths(means: NDArray[np.int32], limit: int) -> NDArray[np.int64]:
    """From rows of `mean_lengths`, each row's mean under any other limit."""
    limit = min(max(limit, LENGTH_LIMITS[0]), LENGTH_LIMITS[-1])
    upper = max(bisect.bisect_left(LENGTH_LIMITS, limit), 1)
    (low, high), (below, above) = LENGTH_LIMITS[upper - 1 : upper + 1], means.T[upper - 1 : upper + 1].astype(np.int64)
    return below + (above - below) * (limit - low) // (high - low)


def balanced_share(lengths: ArrayLike, counts: ArrayLike, team: range, ranks: int) -> range:
    """A team's places in a batch of `counts[0]` examples of `lengths[0]` tokens, then `counts[1]` of `lengths[1]`, ...

    The tokens are cut into equal parts, and an example goes to the part that holds its middle.
    """
    each = np.repeat(np.maximum(lengths, 1, dtype=np.int64), np.asarray(counts))
    twice_the_middles, total = 2 * each.cumsum() - each, int(each.sum())
    cuts = [2 * total * team.start, 2 * total * team.stop]
    return range(*(ranks * twice_the_middles).searchsorted(cuts, side="right"))


def team_of(rank: int, ranks: int, batch_size: int) -> range:
    teams = min(max(batch_size // TEAM_EXAMPLES, 1), ranks)
    team = rank * teams // ranks
    return range(-(-team * ranks // teams), -(-(team + 1) * ranks // teams))


def assign_to_ranks(sizes: NDArray[np.int64], hands: int) -> list[list[int]]:
    """Gives each hand the numbers of its rows of (source, target) sizes, so that both sides come out even.

    The largest go first, each to where it adds least to the sum of the squared loads.
    """
    largest_first = (-sizes.sum(1)).argsort(kind="stable")
    loads = np.zeros((hands, 2), np.int64)
    # A single number is changed sooner through a memoryview than through its array.
    source_loads, target_loads = loads[:, 0].data, loads[:, 1].data
    rows: list[list[int]] = [[] for _ in range(hands)]
    ordered = sizes[largest_first]
    for row, size, (source, target) in zip(largest_first.tolist(), ordered, ordered.tolist(), strict=True):
        hand = loads.dot(size).argmin()
        rows[hand].append(row)
        source_loads[hand] += source
        target_loads[hand] += target
    return [sorted(own) for own in rows]
