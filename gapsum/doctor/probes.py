"""The ranks run these probes together: their first meeting, a test of the shared folder, and a timed all-reduce."""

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
from gapsum.training.distributed.launch import RankInfo, rendezvous
from gapsum.training.distributed.world import World

# This is long, so that the examination's own timeout, which explains itself, comes first.
_STORE_TIMEOUT = datetime.timedelta(minutes=30)
# A network file system may take this long to show a file that another machine has written.
_FILE_VISIBILITY_SECONDS = 10.0
_ALL_REDUCE_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
_WARM_UP_ALL_REDUCES = 2
_TIMED_ALL_REDUCES = 8


class Rendezvous:
    """The ranks meet through a key-value store, and each gets the `machines` of all, in the order of their ranks.

    This needs no process group, which ranks with and without a working GPU could not form. Keep the object until the
    examination ends: on the first rank it serves the store, which the process group will share.
    """

    def __init__(self, place: RankInfo, machine: Machine) -> None:
        self._place = place
        self.machines = [machine]
        if place.size > 1:
            store, _, _ = next(dist.rendezvous(rendezvous(), place.rank, place.size, timeout=_STORE_TIMEOUT))
            self._store = dist.PrefixStore("gapsum-doctor", store)
            self._store.set(f"machine-{place.rank}", json.dumps(dataclasses.asdict(machine)))
            self.machines = [Machine(**json.loads(self._store.get(f"machine-{rank}"))) for rank in range(place.size)]

    def leave(self) -> None:
        """Wait until this rank may exit.

        The others wait until the first has published the report, since a launcher ends all ranks when one exits. The
        first then leaves last, since it serves the store.
        """
        if self._place.rank > 0:
            self._store.get("published")
            self._store.set(f"left-{self._place.rank}", "")
        elif self._place.size > 1:
            self._store.set("published", "")
            self._store.wait([f"left-{rank}" for rank in range(1, self._place.size)])


def probe_folder(folder: str, world: World) -> list[str | None]:
    """Return each rank's fault with the folder, or None. Each writes a file, and must then see those of the others."""
    probe_id = world.gather(uuid.uuid4().hex)[0]
    names = [f".gapsum-doctor-{probe_id}-{rank}" for rank in range(world.size)]
    path = storage.join(folder, names[world.rank])
    try:
        fault = _try_writing(folder, path)
        write_faults = world.gather(fault)
        if fault is None:
            written_names = [name for name, write_fault in zip(names, write_faults, strict=True) if write_fault is None]
            fault = _try_reading(folder, written_names)
        return world.gather(fault)
    finally:
        with contextlib.suppress(GapsumError, OSError):
            storage.remove(path)


def _try_writing(folder: str, path: str) -> str | None:
    """Write a file in the folder, and return what went wrong, if anything did."""
    if not storage.is_remote(folder) and not os.path.isdir(folder):
        return f"{folder} is not a folder there."
    try:
        storage.write_bytes(path, b"gapsum")
    except (GapsumError, OSError) as error:
        # Without the file's name, all ranks have the same message, which is then reported once.
        return str(error).replace(path, f"in {folder}")
    return None


def _try_reading(folder: str, names: list[str]) -> str | None:
    """Wait for these files to appear in the folder, read one, and return what went wrong, if anything did."""
    deadline = time.monotonic() + _FILE_VISIBILITY_SECONDS
    try:
        while not set(names) <= set(storage.list_names(folder)):
            if time.monotonic() > deadline:
                return "The folder there lacks files that other ranks have written."
            time.sleep(0.2)
        storage.read_bytes(storage.join(folder, names[0]))
    except (GapsumError, OSError) as error:
        return str(error)
    return None


def measure_bus_bandwidth(world: World) -> float:
    """Return the bus bandwidth of an all-reduce in bytes per second, or raise if its sums are wrong.

    On n ranks that is 2 (n - 1) / n * bytes / seconds, which stays the same for any n if the links are equal.
    """
    values = torch.zeros(_ALL_REDUCE_ELEMENTS[world.device.type], device=world.device)
    for _ in range(_WARM_UP_ALL_REDUCES):
        world.all_reduce_(values.fill_(1))
    sums_are_right = bool((values == world.size).all())
    values.zero_()
    values[0].item()  # Reading a value waits for the device.
    start = time.perf_counter()
    for _ in range(_TIMED_ALL_REDUCES):
        world.all_reduce_(values)
    values[0].item()
    seconds = (time.perf_counter() - start) / _TIMED_ALL_REDUCES
    if not sums_are_right:  # Raising earlier would leave the other ranks waiting in an all-reduce.
        raise JobFailedError("its sums are wrong")
    return 2 * (world.size - 1) / world.size * values.nbytes / seconds
