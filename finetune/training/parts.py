"""Shares hours of work on examples among the ranks, and stores it in parts so that it continues after a stop."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.io import storage
from gapsum.io.parts import PartStore
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import StoppedError
from gapsum.runtime.progress import Progress
from gapsum.training.distributed.world import World
from gapsum.training.run import LATEST_PART

# How many items each rank makes for one part. The ranks look for a stop request between parts.
_ITEMS_PER_RANK = {"cpu": 128, "cuda": 512}

# Returns the items that have these indexes.
MakeItems = Callable[[Sequence[int]], Iterable[Any]]


@dataclass
class DistributedParts:
    """Makes a long list of items on all ranks. Each part is a JSON list, named by the index of its first item."""

    world: World
    run: str
    stop_requested: Callable[[], bool]

    def items(self, folder: str, count: int, make: MakeItems, doing: str, what: str) -> Iterator[Any]:
        """Yield at least `count` items on every rank: first those stored in `folder`, and then new ones.

        `make` must not communicate with other ranks. `doing` titles the progress bar, and `what` names the items.
        """
        world, store = self.world, PartStore(folder)
        done = 0
        while done < count:
            part = world.run_on_first_rank(functools.partial(_read_part, store, done))
            if not part:
                break
            yield from part
            done += len(part)
        if done >= count:
            return
        with Progress(doing, count, "documents", done=done, shown=world.is_first_rank) as progress:
            while done < count:
                if world.gather_numbers([self.stop_requested()]).any():
                    world.raise_if_any_failed(
                        StoppedError(f"Stopped after {done:,} {what}. The same command continues.")
                    )
                part_size = min(_ITEMS_PER_RANK[world.device.type] * world.size, count - done)
                indexes = [done + offset for offset in world.share(part_size)]
                rank_items = world.run_on_all_ranks(functools.partial(self._make_rank_items, make, indexes, progress))
                part = [item for items in world.gather(rank_items) for item in items]
                world.run_on_first_rank(functools.partial(self._write_part, store, done, part))
                yield from part
                done += len(part)

    def _make_rank_items(self, make: MakeItems, indexes: Sequence[int], progress: Progress) -> list[Any]:
        """Make this rank's items. The progress bar assumes that the other ranks keep pace."""
        items = []
        for item in make(indexes):
            items.append(item)
            progress.advance(self.world.size)
        return items

    def _write_part(self, store: PartStore, first: int, part: list[Any]) -> None:
        """Store a part, and note it in the run's folder, where a scheduler looks for progress."""
        store.write(str(first), part)
        storage.write_json(storage.join(self.run, LATEST_PART), redact(store.path(str(first))))


def _read_part(store: PartStore, first: int) -> list[Any]:
    """Return the part that starts at this index, or no items if it is not stored."""
    return store.read(str(first)) if store.has(str(first)) else []
