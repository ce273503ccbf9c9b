"""SplitMix64 on arrays. Unlike NumPy's generators, it is the same in every release."""

import numpy as np
from numpy.typing import NDArray

INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One to one."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def random_numbers(count: int, seed: int) -> NDArray[np.uint64]:
    """No two are equal."""
    return mixed(np.arange(1, count + 1, dtype=np.uint64) * INCREMENT + np.uint64(seed))
