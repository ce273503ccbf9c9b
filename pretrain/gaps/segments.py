"""Arithmetic on many short arrays at once. For a single one, NumPy's call takes longer than the work."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Segments:
    """Divides the items of an array into consecutive runs, such as all sentences into those of each example."""

    def __init__(self, counts: ArrayLike) -> None:
        self.counts = np.asarray(counts, np.int64)
        self._bounds = _totals_before(self.counts)
        self.starts = self._bounds[:-1]

    def spread(self, by_run: ArrayLike) -> NDArray[Any]:
        """Gives each item the value of its run."""
        return np.asarray(by_run).repeat(self.counts)

    def places(self) -> NDArray[np.int64]:
        """Gives each item its place in its run, from 0."""
        return np.arange(self._bounds[-1]) - self.spread(self.starts)

    def sums(self, by_item: NDArray[Any]) -> NDArray[np.int64]:
        """Gives each run the sum of its items."""
        totals = _totals_before(by_item)[self._bounds]
        return totals[1:] - totals[:-1]

    def running_sums(self, by_item: NDArray[Any]) -> NDArray[np.int64]:
        """Gives each item the sum of its run up to and including it."""
        totals = _totals_before(by_item)
        return totals[1:] - self.spread(totals[self.starts])

    def grouped(self, items: NDArray[np.intp]) -> NDArray[np.intp]:
        """Sorts the numbers of items by their run. Within a run they keep their order."""
        # NumPy sorts numbers of up to 16 bits in linear time.
        run_of_item = self.spread(np.arange(len(self.counts), dtype=np.min_scalar_type(len(self.counts))))
        return items[run_of_item[items].argsort(kind="stable")]

    def split(self, by_item: NDArray[Any]) -> list[NDArray[Any]]:
        """Gives each run a view of its items."""
        return [by_item[start:end] for start, end in itertools.pairwise(self._bounds.tolist())]


def _totals_before(values: NDArray[Any]) -> NDArray[np.int64]:
    """Gives the sum of the values before each one, and then the sum of all."""
    totals = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=totals[1:])
    return totals
