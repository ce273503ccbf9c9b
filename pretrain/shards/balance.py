"""Divides a batch among the ranks so that they have equal numbers of tokens, and so that no rank must ask another.

The batch is cut among teams of ranks by the lengths that the manifest lets one expect. Each rank of a team then reads
all of the team's examples, and so knows their true lengths, by which it takes its share.

All arithmetic is on integers: ranks on different processors must come to the same cuts.
"""

import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gapsum.training.costs import TEAM_EXAMPLES

# These limits are part of the shards' format. A model sees only an example's beginning, so a tar's plain mean length
# would say too little.
LENGTH_LIMITS = (64, 256, 768, 2048)


def mean_lengths(lengths: Sequence[int]) -> list[int]:
    """Return for each of `LENGTH_LIMITS` the mean of `lengths` when they are cut to that limit."""
    cut = np.minimum.outer(LENGTH_LIMITS, np.array(lengths, np.int64))
    return (cut.sum(1) // max(len(lengths), 1)).tolist()


def are_mean_lengths(row: Sequence[int]) -> bool:
    """Return whether a stored row could be a result of `mean_lengths`."""
    return len(row) == len(LENGTH_LIMITS) and min(row) >= 0 and max(row) <= LENGTH_LIMITS[-1]


def expected_lengths(means: NDArray[np.int32], limit: int) -> NDArray[np.int64]:
    """Return each row's mean length under any `limit`, by interpolating in rows of `mean_lengths`."""
    limit = min(max(limit, LENGTH_LIMITS[0]), LENGTH_LIMITS[-1])
    upper = max(bisect.bisect_left(LENGTH_LIMITS, limit), 1)
    low_limit, high_limit = LENGTH_LIMITS[upper - 1], LENGTH_LIMITS[upper]
    low_means, high_means = means.T[upper - 1 : upper + 1].astype(np.int64)
    return low_means + (high_means - low_means) * (limit - low_limit) // (high_limit - low_limit)


def balanced_share(lengths: ArrayLike, counts: ArrayLike, team: range, ranks: int) -> range:
    """Return the positions in a batch that give a team of ranks its share of the tokens.

    The batch has `counts[0]` examples of `lengths[0]` tokens, then `counts[1]` of `lengths[1]`, and so on. Its tokens
    are cut into an equal part for each rank, and an example goes to the part that holds its middle.
    """
    example_lengths = np.repeat(np.maximum(lengths, 1, dtype=np.int64), np.asarray(counts))
    total = int(example_lengths.sum())
    # The middles and the cuts are both multiplied by 2 * ranks, which makes them integers.
    middles = ranks * (2 * example_lengths.cumsum() - example_lengths)
    cuts = [2 * total * team.start, 2 * total * team.stop]
    start, stop = middles.searchsorted(cuts, side="right")
    return range(start, stop)


def team_ranks(rank: int, ranks: int, batch_size: int) -> range:
    """Return the ranks in this rank's team. There are as many teams as can have `TEAM_EXAMPLES` examples each."""
    team_count = min(max(batch_size // TEAM_EXAMPLES, 1), ranks)
    team = rank * team_count // ranks
    # Both divisions round up.
    first_rank = (team * ranks + team_count - 1) // team_count
    next_teams_first_rank = ((team + 1) * ranks + team_count - 1) // team_count
    return range(first_rank, next_teams_first_rank)


def assign_to_ranks(sizes: NDArray[np.int64], ranks: int) -> list[list[int]]:
    """Return for each rank the indexes of its rows of (source, target) sizes, so that both sides are balanced.

    The largest rows go first, each to the rank where it adds least to the sum of the squared loads.
    """
    largest_first = (-sizes.sum(1)).argsort(kind="stable")
    loads = np.zeros((ranks, 2), np.int64)
    # A single number is changed faster through a memoryview than through its array.
    source_loads, target_loads = loads[:, 0].data, loads[:, 1].data
    rows_by_rank: list[list[int]] = [[] for _ in range(ranks)]
    sorted_sizes = sizes[largest_first]
    for row, size, (source, target) in zip(largest_first.tolist(), sorted_sizes, sorted_sizes.tolist(), strict=True):
        rank = loads.dot(size).argmin()
        rows_by_rank[rank].append(row)
        source_loads[rank] += source
        target_loads[rank] += target
    return [sorted(rank_rows) for rank_rows in rows_by_rank]
