"""Streams masked examples from shard folders, for training and for validation. This module needs no torch."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from gapsum.io import storage
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.seeds import derive_seeds
from pretrain.gaps.masking import Gaps, MaskedExample, Masker
from pretrain.shards.balance import assign_to_ranks, balanced_share, team_ranks
from pretrain.shards.data_order import DataOrder, OrderStart, StepExamples, Stretch
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import Split
from pretrain.shards.member import Member

_REMOTE_READ_THREADS = 16
# A step waits for the slowest answer to any rank, so reads from an object store begin this far ahead.
_EXAMPLES_AHEAD, _MAX_STEPS_AHEAD = 1024, 32
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F

# Calling this returns a stretch's examples, and whether they are windows. The read may be under way already.
_PendingRead = Callable[[], tuple[list[Member], bool]]


class _TeamBatch(NamedTuple):
    """Holds a team's positions in the batch of one step, and the reads of the examples there."""

    positions: range
    reads: list[_PendingRead]


class ExampleStream:
    """Reads and masks the examples of any step. The seed and the step decide them, and the number of ranks does not.

    `DataOrder` says which examples a step has. A team of ranks reads its share of them and chooses their gaps, and each
    rank then masks only its own (see `balance`).
    """

    def __init__(
        self,
        folders: Sequence[ShardFolder],
        weights: Sequence[float],
        masker: Masker,
        batch_size: int,
        seed: int,
        last_step: int = 0,
        start: OrderStart | None = None,
    ) -> None:
        """With no `weights`, the folders are mixed by their example counts. Reads run ahead up to `last_step`."""
        sizes = [folder.count("train") for folder in folders]
        self._folders = folders
        self._weights = weights if weights else sizes
        self._masker = masker
        self._batch_size = batch_size
        self._seed = seed
        self._last_step = last_step
        self._order = DataOrder(sizes, self._weights, batch_size, seed, start)
        is_remote = any(storage.is_remote(folder.path) for folder in folders)
        self._read_threads = ThreadPoolExecutor(_REMOTE_READ_THREADS) if is_remote else None
        self._lock = threading.Lock()
        # A request is (step, rank, number of ranks).
        self._prefetched: dict[tuple[int, int, int], _TeamBatch] = {}
        self._previous_request: tuple[int, int, int] | None = None
        self._outage: JobFailedError | None = None

    def team(self, rank: int, ranks: int) -> range:
        """Return the ranks that read the same examples as this one.

        With an object store each rank is a team of its own, so that each example is requested only once. Such requests
        are slow, limited and paid for.
        """
        if self._read_threads:
            return range(rank, rank + 1)
        return team_ranks(rank, ranks, self._batch_size)

    def rank_batch(self, step: int, rank: int, ranks: int) -> list[MaskedExample]:
        """Return one rank's masked examples for a step."""
        with self._lock:
            team_batch = self._start_team_batch(step, rank, ranks)
            if self._read_threads and self._previous_request == (step - 1, rank, ranks):
                self._prefetch_after(step, rank, ranks)
            self._previous_request = step, rank, ranks
        team = self.team(rank, ranks)
        gaps = self._choose_gaps(team_batch.reads, self._mask_seeds(step, team_batch.positions))
        indexes = self._divide_in_team(gaps, team)[team.index(rank)]
        return self._masker.apply_gaps(gaps.select(indexes))

    def all_rank_batches(self, step: int, ranks: int) -> list[list[MaskedExample]]:
        """Return the `rank_batch` of every rank, and read each team's examples only once."""
        batches = []
        for team in dict.fromkeys(self.team(rank, ranks) for rank in range(ranks)):
            team_batch = self._start_team_batch(step, team[0], ranks)
            gaps = self._choose_gaps(team_batch.reads, self._mask_seeds(step, team_batch.positions))
            batches += [self._masker.apply_gaps(gaps.select(indexes)) for indexes in self._divide_in_team(gaps, team)]
        return batches

    def training(self, step: int, positions: range) -> list[MaskedExample]:
        """Return the examples at any positions of a step's batch, with the same masks as the ranks get."""
        reads = self._start_reads("train", self._order.stretches(step, positions))
        return self._masker.apply_gaps(self._choose_gaps(reads, self._mask_seeds(step, positions)))

    def epochs_after(self, step: int) -> float:
        """Return the examples that these folders have given up to a step, as a multiple of all that they hold."""
        return sum(self._order.positions_after(step)) / sum(folder.count("train") for folder in self._folders)

    def validation_sizes(self, max_examples: int) -> list[int]:
        """Return how many examples each folder gives to a validation: its share by weight, if it has that many."""
        return [
            min(folder.count("validation"), round(max_examples * weight / sum(self._weights)))
            for folder, weight in zip(self._folders, self._weights, strict=True)
        ]

    def validation(self, max_examples: int, positions: range) -> list[MaskedExample]:
        """Return the validation examples at these positions.

        They and their masks are the same at every step and under every seed, so that losses can be compared.
        """
        stretches = []
        folder_start = 0
        for source, size in enumerate(self.validation_sizes(max_examples)):
            start = max(positions.start - folder_start, 0)
            stop = min(positions.stop - folder_start, size)
            if start < stop:
                stretches.append(Stretch(source, start, stop - start))
            folder_start += size
        reads = self._start_reads("validation", stretches)
        return self._masker.apply_gaps(self._choose_gaps(reads, derive_seeds("validation", last=positions)))

    def _prefetch_after(self, step: int, rank: int, ranks: int) -> None:
        """Start the reads of the steps after `step`, and forget those of all other steps."""
        steps_ahead = min(max(_EXAMPLES_AHEAD * ranks // self._batch_size, 1), _MAX_STEPS_AHEAD)
        later_steps = range(step + 1, min(step + steps_ahead, self._last_step) + 1)
        self._prefetched = {(later, rank, ranks): self._start_team_batch(later, rank, ranks) for later in later_steps}

    def _start_team_batch(self, step: int, rank: int, ranks: int) -> _TeamBatch:
        """Start to read the examples of this rank's team for a step, unless they are prefetched."""
        if (step, rank, ranks) in self._prefetched:
            return self._prefetched[step, rank, ranks]
        batch = self._order.batch(step)
        positions = self._team_positions(batch, self.team(rank, ranks), ranks)
        return _TeamBatch(positions, self._start_reads("train", batch.stretches(positions)))

    def _team_positions(self, batch: StepExamples, team: range, ranks: int) -> range:
        """Return the positions in the batch that are expected to give a team its share of the tokens."""
        if len(team) == ranks:
            return range(self._batch_size)
        bounds = batch.bounds(range(self._batch_size))
        sources, starts = batch.sources[bounds[:-1]], batch.numbers[bounds[:-1]]
        lengths = [
            folder._expected_lengths(starts[sources == source], self._masker.max_tokens)
            for source, folder in enumerate(self._folders)
        ]
        return balanced_share(np.concatenate(lengths), np.diff(bounds), team, ranks)

    def _divide_in_team(self, gaps: Gaps, team: range) -> Sequence[Sequence[int]]:
        """Return for each rank of the team the indexes of its examples."""
        if len(team) == 1:
            return [range(len(gaps.examples))]
        return assign_to_ranks(self._masker.sizes(gaps), len(team))

    def _mask_seeds(self, step: int, positions: range) -> list[int]:
        """Return the seed of the masks of the example at each of these positions in a step's batch."""
        return derive_seeds(self._seed, "mask", step, last=positions)

    def _start_reads(self, split: Split, stretches: Iterable[Stretch]) -> list[_PendingRead]:
        """Return a read for each stretch. A remote read starts at once in a thread, and a local one when called."""
        reads: list[_PendingRead] = [functools.partial(self._read, split, stretch) for stretch in stretches]
        if self._read_threads is None:
            return reads
        return [self._read_threads.submit(read).result for read in reads]

    def _read(self, split: Split, stretch: Stretch) -> tuple[list[Member], bool]:
        """Return a stretch's examples, and whether they are windows as opposed to whole documents."""
        if self._outage:  # The run ends, and must not wait for every read that was queued to fail as well.
            raise self._outage
        folder = self._folders[stretch.source]
        try:
            return folder._members(split, stretch.start, stretch.count), folder.window > 0
        except JobFailedError as error:
            self._outage = error
            raise

    def _choose_gaps(self, reads: Sequence[_PendingRead], seeds: Sequence[int]) -> Gaps:
        """Finish the reads, and choose the gaps of each example with its seed."""
        members: list[Member] = []
        windowed: list[bool] = []
        for read in reads:
            stretch_members, are_windows = read()
            members += stretch_members
            windowed += [are_windows] * len(stretch_members)
        return self._masker.choose_gaps(members, windowed, _seeded_generators(seeds))


def _seeded_generators(seeds: Iterable[int]) -> Iterator[np.random.Generator]:
    """Yield the same generator again and again, each time with the next seed as its state.

    A new generator is slow to make, and the seeds need no mixing, since they are hashes already.
    """
    bit_generator = np.random.PCG64(0)
    rng = np.random.Generator(bit_generator)
    pcg_state = {"inc": _PCG_INCREMENT}
    state: Any = {"bit_generator": "PCG64", "has_uint32": 0, "uinteger": 0, "state": pcg_state}
    for seed in seeds:
        pcg_state["state"] = seed
        bit_generator.state = state
        yield rng
