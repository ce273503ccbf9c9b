"""Masked examples from shard folders, for training and for validation. Needs no torch."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from gapsum.io import storage
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.seeds import derived_seed
from pretrain.gaps.example import Example
from pretrain.gaps.masking import Masked, Masker
from pretrain.shards.balance import balanced_share, dealt, team_of
from pretrain.shards.data_order import DataOrder, Stretch
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import Split

T = TypeVar("T")

_REMOTE_READERS = 16
# A step waits for the slowest answer to any rank, so reads from a store begin this far ahead.
_EXAMPLES_AHEAD, _MOST_STEPS_AHEAD = 1024, 32
_PCG_STATE: dict[str, Any] = {"bit_generator": "PCG64", "has_uint32": 0, "uinteger": 0}
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F

# Gives a stretch's examples, each with whether it is a window. They may be under way already.
_Read = Callable[[], list[tuple[Example, bool]]]
_Seeded = tuple[tuple[Example, bool], int]


class Stream:
    def __init__(
        self,
        folders: Sequence[ShardFolder],
        weights: Sequence[float],
        masker: Masker,
        batch_size: int,
        seed: int,
        last_step: int = 0,
    ) -> None:
        """With no `weights`, the folders are mixed by their example counts. Reads run ahead up to `last_step`."""
        sizes = [folder.count("train") for folder in folders]
        self._folders, self._masker, self._seed, self._last_step = folders, masker, seed, last_step
        self._weights, self._batch_size = weights or sizes, batch_size
        self._order = DataOrder(sizes, self._weights, batch_size, seed)
        remote = any(storage.is_remote(folder.path) for folder in folders)
        self._readers = ThreadPoolExecutor(_REMOTE_READERS) if remote else None
        self._lock = threading.Lock()
        # Both by step, rank and number of ranks.
        self._ahead: dict[tuple[int, int, int], tuple[range, list[_Read]]] = {}
        self._previous: tuple[int, int, int] | None = None
        self._outage: JobFailedError | None = None

    def team(self, rank: int, ranks: int) -> range:
        """A store is asked for each example only once, since its requests are slow, limited and paid for."""
        return range(rank, rank + 1) if self._readers else team_of(rank, ranks, self._batch_size)

    def share(self, step: int, team: range, ranks: int) -> range:
        """The places in the batch that give a team its part of the tokens."""
        if len(team) == ranks:
            return range(self._batch_size)
        stretches, lengths = list(self._order.stretches(step, range(self._batch_size))), []
        for source, own in itertools.groupby(stretches, lambda stretch: stretch.source):
            lengths += self._folders[source]._expected_lengths([it.start for it in own], self._masker.most_tokens)
        return balanced_share(lengths, [stretch.count for stretch in stretches], team, ranks)

    def of_rank(self, step: int, rank: int, ranks: int) -> list[Masked]:
        with self._lock:
            share, reads = self._begun(step, rank, ranks)
            if self._readers and self._previous == (step - 1, rank, ranks):
                distance = min(max(_EXAMPLES_AHEAD * ranks // self._batch_size, 1), _MOST_STEPS_AHEAD)
                coming = range(step + 1, min(step + distance, self._last_step) + 1)
                self._ahead = {(later, rank, ranks): self._begun(later, rank, ranks) for later in coming}
            self._previous = step, rank, ranks
        team = self.team(rank, ranks)
        return _each(self._masker, self._hands(step, share, reads, team)[team.index(rank)])

    def of_all_ranks(self, step: int, ranks: int) -> list[list[Masked]]:
        """What `of_rank` gives each, with every team's examples read only once."""
        hands = []
        for team in dict.fromkeys(self.team(rank, ranks) for rank in range(ranks)):
            hands += self._hands(step, *self._begun(step, team[0], ranks), team)
        return [_each(self._masker, hand) for hand in hands]

    def _hands(self, step: int, share: range, reads: Sequence[_Read], team: range) -> list[list[_Seeded]]:
        seeded = list(zip(_results(reads), self._mask_seeds(step, share), strict=True))
        if len(team) == 1:
            return [seeded]
        hands: list[list[_Seeded]] = [[] for _ in team]
        for example, hand in zip(seeded, dealt(_each(self._masker.sizes, seeded), len(team)), strict=True):
            hands[hand].append(example)
        return hands

    def training(self, step: int, places: range) -> list[Masked]:
        """Any part of a batch, as the ranks get it."""
        return self._masked(self._begin("train", self._order.stretches(step, places)), self._mask_seeds(step, places))

    def _begun(self, step: int, rank: int, ranks: int) -> tuple[range, list[_Read]]:
        if ahead := self._ahead.get((step, rank, ranks)):
            return ahead
        share = self.share(step, self.team(rank, ranks), ranks)
        return share, self._begin("train", self._order.stretches(step, share))

    def _mask_seeds(self, step: int, places: range) -> list[int]:
        return [derived_seed(self._seed, "mask", step, place) for place in places]

    def validation_sizes(self, most: int) -> list[int]:
        """How many examples each folder gives to a validation: by its weight, as far as it has them."""
        return [
            min(folder.count("validation"), round(most * weight / sum(self._weights)))
            for folder, weight in zip(self._folders, self._weights, strict=True)
        ]

    def validation(self, most: int, share: range) -> list[Masked]:
        """The same examples and masks at every step and under every seed, so that losses compare."""
        stretches, first = [], 0
        for source, size in enumerate(self.validation_sizes(most)):
            low, high = max(share.start - first, 0), min(share.stop - first, size)
            if low < high:
                stretches.append(Stretch(source, low, high - low))
            first += size
        reads = self._begin("validation", stretches)
        return self._masked(reads, [derived_seed("validation", place) for place in share])

    def _begin(self, split: Split, stretches: Iterable[Stretch]) -> list[_Read]:
        reads = [functools.partial(self._read, split, stretch) for stretch in stretches]
        return [self._readers.submit(read).result if self._readers else read for read in reads]

    def _read(self, split: Split, stretch: Stretch) -> list[tuple[Example, bool]]:
        if self._outage:  # The run ends, and must not wait for every read that was queued to fail as well.
            raise self._outage
        folder = self._folders[stretch.source]
        try:
            return [(example, folder.window > 0) for example in folder.read(split, stretch.start, stretch.count)]
        except JobFailedError as error:
            self._outage = error
            raise

    def _masked(self, reads: Sequence[_Read], seeds: Sequence[int]) -> list[Masked]:
        return _each(self._masker, zip(_results(reads), seeds, strict=True))


def _results(reads: Sequence[_Read]) -> list[tuple[Example, bool]]:
    return [example for read in reads for example in read()]


def _each(mask: Callable[[Example, bool, np.random.Generator], T], seeded: Iterable[_Seeded]) -> list[T]:
    """Each example with the draws of its own seed."""
    rng, results = np.random.Generator(np.random.PCG64(0)), []
    for (example, windowed), seed in seeded:
        # The seeds are hashes already, and a new generator would cost a fifth of the loader's time.
        rng.bit_generator.state = _PCG_STATE | {"state": {"state": seed, "inc": _PCG_INCREMENT}}
        results.append(mask(example, windowed, rng))
    return results
