"""The checks that ranks make together."""

import contextlib
import dataclasses
import datetime
import json
import os
import time
import uuid

import torch
import torch.distributed as dist

from gapsum.doctor.machine import Machine
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.training.distributed.launch import Place, rendezvous
from gapsum.training.distributed.world import World

# The examination's own deadline comes first, and explains itself.
_PATIENCE = datetime.timedelta(minutes=30)
# A network file system may take this long to show another machine's file.
_SHOWING_SECONDS = 10.0
_EXCHANGED_NUMBERS = {"cpu": 1 << 22, "cuda": 1 << 26}
_WARM_UPS, _REPEATS = 2, 8


class RollCall:
    """The ranks' first meeting. It needs no process group, which ranks with and without a working GPU could not form.

    Keep it until the ranks part: the first one serves the store, and the process group will share that.
    """

    def __init__(self, place: Place, own: Machine) -> None:
        self._place, self.machines = place, [own]
        if place.size > 1:
            store, _, _ = next(dist.rendezvous(rendezvous(), place.rank, place.size, timeout=_PATIENCE))
            self._store = dist.PrefixStore("gapsum-doctor", store)
            self._store.set(f"machine-{place.rank}", json.dumps(dataclasses.asdict(own)))
            self.machines = [Machine(**json.loads(self._store.get(f"machine-{rank}"))) for rank in range(place.size)]

    def part(self) -> None:
        """The first rank must have spoken before a launcher sees another end, and must itself leave last."""
        if self._place.rank:
            self._store.get("spoken")
            self._store.set(f"left-{self._place.rank}", "")
        elif self._place.size > 1:
            self._store.set("spoken", "")
            self._store.wait([f"left-{rank}" for rank in range(1, self._place.size)])


def folder_faults(folder: str, world: World) -> list[str | None]:
    """By rank. Each writes a file, and must then see the files of all that could."""
    token = world.gather(uuid.uuid4().hex)[0]
    names = [f".gapsum-doctor-{token}-{rank}" for rank in range(world.size)]
    own = storage.join(folder, names[world.rank])
    try:
        faults = world.gather(_fault_in_writing(folder, own))
        written = [name for name, fault in zip(names, faults, strict=True) if fault is None]
        return world.gather(faults[world.rank] or _fault_in_reading(folder, written))
    finally:
        with contextlib.suppress(GapsumError, OSError):
            storage.remove(own)


def _fault_in_writing(folder: str, path: str) -> str | None:
    if not storage.is_remote(folder) and not os.path.isdir(folder):
        return f"{folder} is not a folder there."
    try:
        storage.write_bytes(path, b"gapsum")
    except (GapsumError, OSError) as error:
        return str(error).replace(path, f"in {folder}")  # The same words on all ranks.
    return None


def _fault_in_reading(folder: str, names: list[str]) -> str | None:
    deadline = time.monotonic() + _SHOWING_SECONDS
    try:
        while not set(names) <= set(storage.list_names(folder)):
            if time.monotonic() > deadline:
                return "The folder there lacks files that other ranks have written."
            time.sleep(0.2)
        storage.read_bytes(storage.join(folder, names[0]))
    except (GapsumError, OSError) as error:
        return str(error)
    return None


def bus_bandwidth(world: World) -> float:
    """2 (n - 1) / n * bytes / seconds of an all-reduce on n ranks, which equal links keep the same for any n."""
    numbers = torch.zeros(_EXCHANGED_NUMBERS[world.device.type], device=world.device)
    for _ in range(_WARM_UPS):
        world.sum_(numbers.fill_(1))
    is_right = bool((numbers == world.size).all())
    numbers.zero_()[0].item()  # Reading a number waits for the device.
    start = time.perf_counter()
    for _ in range(_REPEATS):
        world.sum_(numbers)
    numbers[0].item()
    seconds = (time.perf_counter() - start) / _REPEATS
    if not is_right:
        raise JobFailedError("its sums are wrong")
    return 2 * (world.size - 1) / world.size * numbers.nbytes / seconds
