"""Decides which example stands at each position of the training stream.

Any position is computed directly, so a run that continues replays nothing. A source is one shard folder.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from gapsum.runtime.seeds import Permutation, derive_seed

# Neighbours in a shard are read together. They are unrelated, since a shard is shuffled when it is written.
BLOCK = 16


@dataclass(frozen=True)
class Stretch:
    """Names neighbouring examples of one source, which one read can fetch."""

    source: int
    start: int
    count: int


@dataclass(frozen=True)
class StepExamples:
    """Holds the examples of one step. Each array has one value for each position in the batch."""

    sources: NDArray[np.int64]
    # This is each example's number in its source.
    numbers: NDArray[np.int64]
    starts_stretch: NDArray[np.bool_]

    def bounds(self, share: range) -> NDArray[np.int64]:
        """Return the position at which each stretch of `share` begins, and then the share's end."""
        is_bound = np.append(self.starts_stretch[share.start : share.stop], True)
        is_bound[0] = True
        return share.start + is_bound.nonzero()[0]

    def stretches(self, share: range) -> list[Stretch]:
        """Return the stretches that make up the positions `share`."""
        bounds = self.bounds(share)
        sources = self.sources[bounds[:-1]].tolist()
        starts = self.numbers[bounds[:-1]].tolist()
        return list(map(Stretch, sources, starts, np.diff(bounds).tolist()))


@dataclass(frozen=True)
class OrderStart:
    """Says where an order takes over from earlier ones, which may have had other sources, weights and batch sizes."""

    # The steps that the earlier orders took, and the examples in them.
    step: int
    examples: int
    # For each source, the number that seeds its shuffles, and how many examples it has given so far.
    keys: Sequence[int]
    positions: Sequence[int]


class DataOrder:
    """Mixes the sources by their `weights`, and passes through each in epochs that have every example once."""

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        batch_size: int,
        seed: int,
        start: OrderStart | None = None,
    ) -> None:
        self._sizes, self._batch_size, self._seed = sizes, batch_size, seed
        self._weights = [Fraction(weight) for weight in weights]
        self._start = start or OrderStart(0, 0, keys=range(len(sizes)), positions=[0] * len(sizes))
        # The mix counts on from the earlier examples, so that the same weights give the same batches as before.
        counts = self._counts_by_source(self._start.examples)
        self._offsets = [position - count for position, count in zip(self._start.positions, counts, strict=True)]
        # A step may end a source's epoch and begin the next.
        self._shuffle = functools.lru_cache(2 * len(sizes))(self._new_shuffle)

    def batch(self, step: int) -> StepExamples:
        """Return the examples of a step. Steps count from 1.

        A step up to the order's start gets a typical batch, which need not be the one that was trained on.
        """
        before, after = self.positions_after(step - 1), self.positions_after(step)
        sources = np.arange(len(self._sizes)).repeat(np.subtract(after, before))
        parts = [
            self._examples_in_epoch(source, epoch, positions)
            for source, size in enumerate(self._sizes)
            for epoch, positions in _split_by_epoch(range(before[source], after[source]), size)
        ]
        numbers, starts_stretch = map(np.concatenate, zip(*parts, strict=True))
        return StepExamples(sources, numbers, starts_stretch)

    def stretches(self, step: int, share: range) -> list[Stretch]:
        """Return the stretches at the positions `share` in the batch of `step`."""
        return self.batch(step).stretches(share)

    def examples_after(self, step: int) -> int:
        """Return how many examples all steps up to this one have."""
        return self._start.examples + (step - self._start.step) * self._batch_size

    def positions_after(self, step: int) -> list[int]:
        """Return how many examples each source has given up to this step, over all its epochs."""
        counts = self._counts_by_source(self.examples_after(step))
        return [offset + count for offset, count in zip(self._offsets, counts, strict=True)]

    def _counts_by_source(self, total: int) -> list[int]:
        """Return how many of the first `total` examples come from each source. No count falls as `total` grows."""
        counts = []
        for index, weight in enumerate(self._weights):
            counts.append(int(total * weight / sum(self._weights[index:])))
            total -= counts[-1]
        return counts

    def _examples_in_epoch(
        self, source: int, epoch: int, positions: range
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the example's number at each of these positions in an epoch, and whether a stretch begins there.

        An epoch takes the blocks of `BLOCK` neighbours in a shuffled order.
        """
        size = self._sizes[source]
        block_order, rotation = self._shuffle(source, epoch)
        first_block, skipped = divmod(positions.start, BLOCK)
        end_block = (positions.stop + BLOCK - 1) // BLOCK
        blocks = np.arange(first_block, end_block)
        full_blocks = slice(size // BLOCK - first_block)  # The short last block stays last.
        blocks[full_blocks] = block_order(blocks[full_blocks])
        in_blocks = np.add.outer(blocks * BLOCK + rotation, np.arange(BLOCK)).ravel()
        numbers = in_blocks[skipped : skipped + len(positions)] % size
        # A stretch starts at the first position, at each block, and where the rotation wraps around.
        starts_stretch = numbers == 0
        starts_stretch[0] = True
        starts_stretch[-skipped % BLOCK :: BLOCK] = True
        return numbers, starts_stretch

    def _new_shuffle(self, source: int, epoch: int) -> tuple[Permutation, int]:
        """Return the order of an epoch's blocks, and a rotation, which gives each epoch other blocks."""
        size, key = self._sizes[source], derive_seed(self._seed, "order", self._start.keys[source], epoch)
        return Permutation(size // BLOCK, key), key % size


def _split_by_epoch(positions: range, size: int) -> Iterator[tuple[int, range]]:
    """Divide positions in an endless series of epochs of `size` items, and yield each epoch with its positions."""
    position = positions.start
    while position < positions.stop:
        epoch, offset = divmod(position, size)
        count = min(positions.stop - position, size - offset)
        yield epoch, range(offset, offset + count)
        position += count
