"""Masked examples from shard folders, for training and for validation. Needs no torch."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gapsum.io import storage
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.seeds import derived_seeds
from pretrain.gaps.masking import Gaps, Masked, Masker
from pretrain.shards.balance import assign_to_ranks, balanced_share, team_of
from pretrain.shards.data_order import DataOrder, StepExamples, Stretch
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import Split
from pretrain.shards.member import Member

_REMOTE_READERS = 16
# A step waits for the slowest answer to any rank, so reads from a store begin this far ahead.
_EXAMPLES_AHEAD, _MOST_STEPS_AHEAD = 1024, 32
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F

# Gives a stretch's examples, and whether they are windows. They may be under way already.
_Read = Callable[[], tuple[list[Member], bool]]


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

    def _share(self, batch: StepExamples, team: range, ranks: int) -> range:
        """The places in the batch that give a team its part of the tokens."""
        if len(team) == ranks:
            return range(self._batch_size)
        bounds = batch.bounds(range(self._batch_size))
        sources, starts = batch.sources[bounds[:-1]], batch.numbers[bounds[:-1]]
        lengths = [
            folder._expected_lengths(starts[sources == source], self._masker.most_tokens)
            for source, folder in enumerate(self._folders)
        ]
        return balanced_share(np.concatenate(lengths), np.diff(bounds), team, ranks)

    def of_rank(self, step: int, rank: int, ranks: int) -> list[Masked]:
        with self._lock:
            share, reads = self._begun(step, rank, ranks)
            if self._readers and self._previous == (step - 1, rank, ranks):
                distance = min(max(_EXAMPLES_AHEAD * ranks // self._batch_size, 1), _MOST_STEPS_AHEAD)
                coming = range(step + 1, min(step + distance, self._last_step) + 1)
                self._ahead = {(later, rank, ranks): self._begun(later, rank, ranks) for later in coming}
            self._previous = step, rank, ranks
        team = self.team(rank, ranks)
        gaps = self._gaps(reads, self._mask_seeds(step, share))
        return self._masker.masked(gaps.of(self._hands(gaps, team)[team.index(rank)]))

    def of_all_ranks(self, step: int, ranks: int) -> list[list[Masked]]:
        """What `of_rank` gives each, with every team's examples read only once."""
        hands = []
        for team in dict.fromkeys(self.team(rank, ranks) for rank in range(ranks)):
            share, reads = self._begun(step, team[0], ranks)
            gaps = self._gaps(reads, self._mask_seeds(step, share))
            hands += [self._masker.masked(gaps.of(hand)) for hand in self._hands(gaps, team)]
        return hands

    def _hands(self, gaps: Gaps, team: range) -> Sequence[Sequence[int]]:
        """Gives each rank of the team the numbers of its examples."""
        return [range(len(gaps.examples))] if len(team) == 1 else assign_to_ranks(self._masker.sizes(gaps), len(team))

    def training(self, step: int, places: range) -> list[Masked]:
        """Any part of a batch, as the ranks get it."""
        gaps = self._gaps(self._begin("train", self._order.stretches(step, places)), self._mask_seeds(step, places))
        return self._masker.masked(gaps)

    def _begun(self, step: int, rank: int, ranks: int) -> tuple[range, list[_Read]]:
        if ahead := self._ahead.get((step, rank, ranks)):
            return ahead
        batch = self._order.batch(step)
        share = self._share(batch, self.team(rank, ranks), ranks)
        return share, self._begin("train", batch.stretches(share))

    def _mask_seeds(self, step: int, places: range) -> list[int]:
        return derived_seeds(self._seed, "mask", step, last=places)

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
        gaps = self._gaps(self._begin("validation", stretches), derived_seeds("validation", last=share))
        return self._masker.masked(gaps)

    def _begin(self, split: Split, stretches: Iterable[Stretch]) -> list[_Read]:
        reads = [functools.partial(self._read, split, stretch) for stretch in stretches]
        return [self._readers.submit(read).result if self._readers else read for read in reads]

    def _read(self, split: Split, stretch: Stretch) -> tuple[list[Member], bool]:
        if self._outage:  # The run ends, and must not wait for every read that was queued to fail as well.
            raise self._outage
        folder = self._folders[stretch.source]
        try:
            return folder._members(split, stretch.start, stretch.count), folder.window > 0
        except JobFailedError as error:
            self._outage = error
            raise

    def _gaps(self, reads: Sequence[_Read], seeds: Sequence[int]) -> Gaps:
        members: list[Member] = []
        windowed: list[bool] = []
        for read in reads:
            found, are_windows = read()
            members += found
            windowed += [are_windows] * len(found)
        return self._masker.gaps(members, windowed, _generators(seeds))


def _generators(seeds: Iterable[int]) -> Iterator[np.random.Generator]:
    """Gives one generator in the state of each seed. They are hashes already, and a new generator is slow to make."""
    rng, pcg = np.random.Generator(bits := np.random.PCG64(0)), {"inc": _PCG_INCREMENT}
    state: Any = {"bit_generator": "PCG64", "has_uint32": 0, "uinteger": 0, "state": pcg}
    for seed in seeds:
        pcg["state"] = seed
        bits.state = state
        yield rng
