"""Compute bootstrap intervals and a paired permutation test for the means of columns.

Random draws are made a few at a time, so memory does not grow with their number.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

RESAMPLES = 1000
PERMUTATIONS = 9999
_DRAWS_PER_BLOCK = 1 << 18


def bootstrap_intervals(values: FloatArray, seed: int) -> FloatArray:
    """Return the 95% percentile interval of each column's mean over resamples of the rows, with shape [columns, 2]."""
    rng = np.random.default_rng(seed)
    row_count = len(values)
    means = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(rng.integers(row_count, size=row_count), minlength=row_count)
        means.append(times_drawn @ values / row_count)
    return np.percentile(means, [2.5, 97.5], axis=0).T


def paired_p_values(differences: FloatArray, seed: int) -> FloatArray:
    """Return each column's two-sided p from a permutation test, which swaps the two systems within rows at random.

    p = (1 + permutations whose |sum| is at least the observed one) / (1 + permutations). With so few rows that all
    permutations can be tried, p is their exact share.
    """
    row_count = len(differences)
    if row_count < PERMUTATIONS.bit_length():
        return _count_extreme_sums(differences, [_all_swaps(row_count)]) / 2**row_count
    extreme_count = _count_extreme_sums(differences, _random_swaps(row_count, seed))
    return (extreme_count + 1) / (PERMUTATIONS + 1)


def _count_extreme_sums(differences: FloatArray, swap_blocks: Iterable[NDArray[np.integer]]) -> FloatArray:
    """Count for each column the permutations whose |sum| is at least the observed one.

    A block has the shape [permutations, rows], with a 1 where the two systems are swapped.
    """
    observed_sum = differences.sum(axis=0)
    # Sums that are equal in theory may round differently.
    tolerance = 1e-11 * np.abs(differences).sum(axis=0)
    threshold = np.abs(observed_sum) - tolerance
    extreme_count = np.zeros(differences.shape[1])
    for swaps in swap_blocks:
        permuted_sums = observed_sum - 2 * (swaps.astype(np.float64) @ differences)
        extreme_count += (np.abs(permuted_sums) >= threshold).sum(axis=0)
    return extreme_count


def _all_swaps(row_count: int) -> NDArray[np.integer]:
    """Return one block with every permutation. Row i holds the bits of the number i."""
    numbers = np.arange(2**row_count)[:, None]
    return (numbers >> np.arange(row_count)) & 1


def _random_swaps(row_count: int, seed: int) -> Iterator[NDArray[np.uint8]]:
    """Yield blocks of random permutations, `PERMUTATIONS` in all."""
    rng = np.random.default_rng(seed)
    block_size = max(1, _DRAWS_PER_BLOCK // row_count)
    byte_count = (row_count + 7) // 8
    for start in range(0, PERMUTATIONS, block_size):
        permutation_count = min(block_size, PERMUTATIONS - start)
        random_bytes = rng.integers(256, size=(permutation_count, byte_count), dtype=np.uint8)
        yield np.unpackbits(random_bytes, axis=1, count=row_count)
