"""Compute bootstrap intervals, a paired permutation test, and the margin of a mean over seeds and documents.

Random draws are made a few at a time, so memory does not grow with their number.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

RESAMPLES = 1000
PERMUTATIONS = 9999
# The probability beyond each end of a 95% interval.
TAIL = 0.025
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


def margin_over_seeds_and_documents(terms: Sequence[FloatArray], tail: float = TAIL) -> float:
    """Return half the width of the confidence interval of the sum of the terms' means.

    Each term is [seeds, documents]. All have the same documents, at least two, and each has seeds of its own. So a
    difference that is paired by seed is one term, and an unpaired one is two. A term with one seed adds no seed noise.

    Seeds and documents are crossed random effects. Each variance component brings its own quantile of Student's t, as
    in Cochran and Cox's test. With three seeds, Satterthwaite's degrees of freedom would reject up to 8% of true null
    hypotheses at the 5% level.
    """
    from scipy.special import stdtrit  # It is slow to import, and `evaluate` does not need it.

    documents = terms[0].shape[1]
    by_document = np.sum([term.mean(axis=0) for term in terms], axis=0)
    document_variance = by_document.var(ddof=1) / documents
    variances, degrees_of_freedom = [], []
    for term in terms:
        seeds = len(term)
        if seeds == 1:
            continue
        by_seed = term.mean(axis=1)
        variances.append(by_seed.var(ddof=1) / seeds)
        degrees_of_freedom.append(seeds - 1)
        # The interaction of seeds and documents is in the spread of both, and must count only once.
        residuals = term - by_seed[:, None] - term.mean(axis=0) + term.mean()
        residual_mean_square = np.square(residuals).sum() / ((seeds - 1) * (documents - 1))
        document_variance -= residual_mean_square / term.size
    variances.append(max(document_variance, 0.0))
    degrees_of_freedom.append(documents - 1)

    if sum(variances) == 0:
        return 0.0
    quantile = np.average(stdtrit(degrees_of_freedom, 1 - tail), weights=variances)
    return float(quantile) * math.sqrt(sum(variances))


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
