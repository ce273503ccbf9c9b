"""How many sentences become gaps, and which."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A product such as 100 * 0.29 falls short of its true value by a few parts in 10^16.
_ROUNDING_ALLOWANCE = 1 + 1e-12


def gap_count(sentences: int, ratio: float) -> int:
    """m = min(n, max(1, floor(n * ratio)))"""
    return int(gap_counts(np.array(sentences), ratio))


def gap_counts(sentences: NDArray[np.int64], ratios: float | NDArray[np.float64]) -> NDArray[np.int64]:
    """Gives the `gap_count` of each example."""
    rounded_down = (sentences * ratios * _ROUNDING_ALLOWANCE).astype(np.int64)
    return np.minimum(sentences, np.maximum(1, rounded_down))


def rank_order(priorities: ArrayLike) -> NDArray[np.intp]:
    """Sentence numbers from the first gap to the last: the highest priority first, and on a tie the later sentence."""
    return np.argsort(priorities, kind="stable")[::-1]
