"""Which example stands at each place of the training stream. Any place is found at once, so nothing is replayed."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from gapsum.runtime.seeds import Permutation, derived_seed

# Neighbours in a shard are read together. They are unrelated, since a shard is shuffled when it is written.
BLOCK = 16


@dataclass(frozen=True)
class Stretch:
    """Neighbouring examples of one source."""

    source: int
    start: int
    count: int


@dataclass(frozen=True)
class StepExamples:
    """The examples of a step. Each array has one value for each place."""

    sources: NDArray[np.int64]
    # An example's number in its source.
    numbers: NDArray[np.int64]
    opens_stretch: NDArray[np.bool_]

    def bounds(self, share: range) -> NDArray[np.int64]:
        """Gives the place at which each stretch of `share` begins, and then the share's end."""
        opens = np.append(self.opens_stretch[share.start : share.stop], True)
        opens[0] = True
        return share.start + opens.nonzero()[0]

    def stretches(self, share: range) -> list[Stretch]:
        bounds = self.bounds(share)
        firsts, counts = bounds[:-1], np.diff(bounds)
        return list(map(Stretch, self.sources[firsts].tolist(), self.numbers[firsts].tolist(), counts.tolist()))


class DataOrder:
    """Each source is passed through in epochs, each example once in each. `weights` are the sources' shares."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], batch_size: int, seed: int) -> None:
        self._sizes, self._batch_size, self._seed = sizes, batch_size, seed
        self._weights = [Fraction(weight) for weight in weights]
        # A step may end a source's epoch and begin the next.
        self._shuffle = functools.lru_cache(2 * len(sizes))(self._new_shuffle)

    def batch(self, step: int) -> StepExamples:
        """Steps are counted from 1."""
        before, after = self._taken((step - 1) * self._batch_size), self._taken(step * self._batch_size)
        sources = np.arange(len(self._sizes)).repeat(np.subtract(after, before))
        parts = [
            self._of_epoch(source, epoch, places)
            for source, size in enumerate(self._sizes)
            for epoch, places in _by_epoch(range(before[source], after[source]), size)
        ]
        numbers, opens_stretch = map(np.concatenate, zip(*parts, strict=True))
        return StepExamples(sources, numbers, opens_stretch)

    def stretches(self, step: int, share: range) -> list[Stretch]:
        """Gives the places `share` in the batch of `step`."""
        return self.batch(step).stretches(share)

    def _taken(self, total: int) -> list[int]:
        """How many of the first `total` examples come from each source. No count ever falls as `total` grows."""
        counts = []
        for index, weight in enumerate(self._weights):
            counts.append(int(total * weight / sum(self._weights[index:])))
            total -= counts[-1]
        return counts

    def _of_epoch(self, source: int, epoch: int, places: range) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Gives the example's number for each of these places in an epoch, and whether a stretch begins there."""
        size, (block_order, rotation) = self._sizes[source], self._shuffle(source, epoch)
        first_block, skipped = divmod(places.start, BLOCK)
        blocks = np.arange(first_block, -(-places.stop // BLOCK))
        whole = slice(size // BLOCK - first_block)  # The short last block stays last.
        blocks[whole] = block_order(blocks[whole])
        in_blocks = np.add.outer(blocks * BLOCK + rotation, np.arange(BLOCK)).ravel()
        numbers = in_blocks[skipped : skipped + len(places)] % size
        opens_stretch = numbers == 0
        opens_stretch[-skipped % BLOCK :: BLOCK] = opens_stretch[0] = True
        return numbers, opens_stretch

    def _new_shuffle(self, source: int, epoch: int) -> tuple[Permutation, int]:
        """Gives the order of an epoch's blocks, and a rotation, by which each epoch has other blocks."""
        size, key = self._sizes[source], derived_seed(self._seed, "order", source, epoch)
        return Permutation(size // BLOCK, key), key % size


def _by_epoch(positions: range, size: int) -> Iterator[tuple[int, range]]:
    """Divides positions in an endless series of passes through `size` items into each epoch and its places."""
    position = positions.start
    while position < positions.stop:
        epoch, place = divmod(position, size)
        count = min(positions.stop - position, size - place)
        yield epoch, range(place, place + count)
        position += count
