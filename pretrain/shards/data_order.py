"""Which example stands at each place of the training stream. Any place is found at once, so nothing is replayed."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from gapsum.runtime.seeds import derived_seed, shuffled

# Neighbours in a shard are read together. They are unrelated, since a shard is shuffled when it is written.
BLOCK = 16


@dataclass(frozen=True)
class Stretch:
    """Neighbouring examples of one source."""

    source: int
    start: int
    count: int


class DataOrder:
    """Each source is passed through in epochs, each example once in each. `weights` are the sources' shares."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], batch_size: int, seed: int) -> None:
        self._sizes, self._batch_size, self._seed = sizes, batch_size, seed
        self._weights = [Fraction(weight) for weight in weights]

    def stretches(self, step: int, share: range) -> Iterator[Stretch]:
        """The places `share` in the batch of `step`, which is counted from 1."""
        before, after = self._taken((step - 1) * self._batch_size), self._taken(step * self._batch_size)
        place = 0
        for source, (first, end) in enumerate(zip(before, after, strict=True)):
            low, high = max(share.start - place, 0), min(share.stop - place, end - first)
            yield from self._of_source(source, first + low, first + high)
            place += end - first

    def _taken(self, total: int) -> list[int]:
        """How many of the first `total` examples come from each source. No count ever falls as `total` grows."""
        counts = []
        for index, weight in enumerate(self._weights):
            counts.append(int(total * weight / sum(self._weights[index:])))
            total -= counts[-1]
        return counts

    def _of_source(self, source: int, position: int, end: int) -> Iterator[Stretch]:
        size = self._sizes[source]
        while position < end:
            epoch, place = divmod(position, size)
            key = _epoch_key(self._seed, source, epoch)
            block, within = divmod(place, BLOCK)
            if block < size // BLOCK:  # The short last block stays last.
                block = shuffled(block, size // BLOCK, key)
            # The rotation gives each epoch other blocks, and another last one.
            start = (block * BLOCK + within + key) % size
            count = min(end - position, BLOCK - within, size - place, size - start)
            yield Stretch(source, start, count)
            position += count


@functools.lru_cache(maxsize=64)
def _epoch_key(seed: int, source: int, epoch: int) -> int:
    return derived_seed(seed, "order", source, epoch)
