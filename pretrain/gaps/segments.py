"""Does arithmetic on many short arrays at once. For a single one, NumPy's call takes longer than the work."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Segments:
    """Divides the items of an array into consecutive segments, such as all sentences into those of each example."""

    def __init__(self, counts: ArrayLike) -> None:
        self.counts = np.asarray(counts, np.int64)
        self._bounds = _prefix_sums(self.counts)
        self.starts = self._bounds[:-1]

    def repeat(self, by_segment: ArrayLike) -> NDArray[Any]:
        """Return for each item the value of its segment."""
        return np.asarray(by_segment).repeat(self.counts)

    def positions(self) -> NDArray[np.int64]:
        """Return for each item its position in its segment, from 0."""
        return np.arange(self._bounds[-1]) - self.repeat(self.starts)

    def sums(self, by_item: NDArray[Any]) -> NDArray[np.int64]:
        """Return for each segment the sum of its items."""
        totals = _prefix_sums(by_item)[self._bounds]
        return totals[1:] - totals[:-1]

    def running_sums(self, by_item: NDArray[Any]) -> NDArray[np.int64]:
        """Return for each item the sum of its segment up to and including that item."""
        totals = _prefix_sums(by_item)
        return totals[1:] - self.repeat(totals[self.starts])

    def sort_by_segment(self, items: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the indexes of items sorted by their segment. Within a segment they keep their order."""
        smallest_type = np.min_scalar_type(len(self.counts))  # NumPy sorts numbers of up to 16 bits in linear time.
        segment_of_item = self.repeat(np.arange(len(self.counts), dtype=smallest_type))
        return items[segment_of_item[items].argsort(kind="stable")]

    def split(self, by_item: NDArray[Any]) -> list[NDArray[Any]]:
        """Return for each segment a view of its items."""
        return [by_item[start:end] for start, end in itertools.pairwise(self._bounds.tolist())]


def _prefix_sums(values: NDArray[Any]) -> NDArray[np.int64]:
    """Return the sum of the values before each one, and then the sum of all."""
    totals = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=totals[1:])
    return totals
