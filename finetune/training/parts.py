"""Work on examples that takes hours: it is shared among the ranks and stored in parts, and continues after a stop."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.io import storage
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import StoppedError
from gapsum.runtime.progress import Progress
from gapsum.training.distributed.world import World
from gapsum.training.run import LATEST_PART

# By each rank, between two looks at whether to stop.
_AT_ONCE = {"cpu": 128, "cuda": 512}


@dataclass
class Parts:
    """Each part is a JSON list, named by the place of its first item."""

    world: World
    run: str
    stop_requested: Callable[[], bool]

    def items(
        self, folder: str, count: int, make: Callable[[Sequence[int]], Iterable[Any]], doing: str, what: str
    ) -> Iterator[Any]:
        """At least `count`, on every rank. `make` gives those of some places, and must not communicate."""
        world, done = self.world, 0
        while done < count and (part := world.on_first(functools.partial(_stored, folder, done))):
            yield from part
            done += len(part)
        if done >= count:
            return
        with Progress(doing, count, "documents", done=done, shown=world.is_first) as progress:

            def made(places: Sequence[int]) -> list[Any]:
                items = []
                for item in make(places):
                    items.append(item)
                    progress.advance(world.size)
                return items

            while done < count:
                if world.gather_numbers([self.stop_requested()]).any():
                    world.raise_first(StoppedError(f"Stopped after {done:,} {what}. The same command continues."))
                share = world.share(min(_AT_ONCE[world.device.type] * world.size, count - done))
                mine = world.together(functools.partial(made, [done + place for place in share]))
                part = [item for own in world.gather(mine) for item in own]
                world.on_first(functools.partial(self._store, _path(folder, done), part))
                yield from part
                done += len(part)

    def _store(self, path: str, part: list[Any]) -> None:
        storage.write_json(path, part, indent=None)
        storage.write_json(storage.join(self.run, LATEST_PART), redacted(path))


def _path(folder: str, first: int) -> str:
    return storage.join(folder, f"{first}.json")


def _stored(folder: str, first: int) -> list[Any]:
    return storage.read_json(path) if storage.exists(path := _path(folder, first)) else []
