"""Intervals and a paired test for the means of columns. Draws are made a few at a time, so memory stays flat."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RESAMPLES = 1000
PERMUTATIONS = 9999
_NUMBERS_AT_ONCE = 1 << 18


def bootstrap_intervals(values: Floats, seed: int) -> Floats:
    """[columns, 2]: the 2.5th and 97.5th percentiles of each column's mean, over resamples of the rows."""
    rng, rows = np.random.default_rng(seed), len(values)
    means = [np.bincount(rng.integers(rows, size=rows), minlength=rows) @ values / rows for _ in range(RESAMPLES)]
    return np.percentile(means, [2.5, 97.5], axis=0).T


def paired_p_values(differences: Floats, seed: int) -> Floats:
    """For each column, the two-sided p of a permutation test, which swaps the two systems in each row at random.

    p = (1 + swaps with |sum| at least the observed) / (1 + swaps). With few rows, it is the share of all swaps.
    """
    rows, total = len(differences), differences.sum(axis=0)
    exact = rows < PERMUTATIONS.bit_length()
    swaps = [np.arange(1 << rows)[:, None] >> np.arange(rows) & 1] if exact else _random_swaps(rows, seed)
    observed = np.abs(total) - 1e-11 * np.abs(differences).sum(axis=0)  # Equal sums may round apart.
    extreme = np.zeros(differences.shape[1])
    for swapped in swaps:
        extreme += (np.abs(total - 2 * (swapped.astype(np.float64) @ differences)) >= observed).sum(axis=0)
    return extreme / (1 << rows) if exact else (extreme + 1) / (PERMUTATIONS + 1)


def _random_swaps(rows: int, seed: int) -> Iterator[NDArray[np.uint8]]:
    rng, at_once = np.random.default_rng(seed), max(1, _NUMBERS_AT_ONCE // rows)
    for done in range(0, PERMUTATIONS, at_once):
        packed = rng.integers(256, size=(min(at_once, PERMUTATIONS - done), (rows + 7) // 8), dtype=np.uint8)
        yield np.unpackbits(packed, axis=1, count=rows)
