"""Numbers that the ranks tell each other beside training, and moments on the device's clock. Neither waits."""

import functools
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gapsum.training.distributed.world import World


class Moment:
    """When the device has done all that it was given so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.monotonic()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Only once it has come."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._time - earlier._time


class Post:
    """A row from every rank: `numbers`, and then `results`, which are still on the device.

    On GPUs it travels over NCCL in line with the training, where a ring of hosts would take tens of milliseconds.
    """

    def __init__(self, world: World, numbers: Sequence[float], results: Tensor) -> None:
        on_gpu = world.device.type == "cuda"
        results = results.double()
        self._table = torch.zeros(world.size, len(numbers) + len(results), dtype=torch.float64, pin_memory=on_gpu)
        self._table.numpy()[world.rank, : len(numbers)] = numbers
        table = self._table.to(world.device, non_blocking=True)
        table[world.rank, len(numbers) :] = results
        self._sending = None
        if on_gpu:
            self._table.copy_(world.sum_(table), non_blocking=True)
        elif world.size > 1:
            self._sending = dist.all_reduce(table, async_op=True)
        self.moment = Moment(world.device)

    @functools.cached_property
    def table(self) -> Tensor:
        """[ranks, numbers and results]. Waits for them."""
        if self._sending:
            self._sending.wait()
        self.moment.wait()
        return self._table
