"""Sends a few numbers to all ranks, and takes the time on the device, without making the host wait."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gapsum.training.distributed.world import World


class DeviceTimestamp:
    """The time at which the device finishes all the work that was launched before this object was made."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.monotonic()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        """Block the host until the device has reached this point."""
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceTimestamp") -> float:
        """Return the seconds between the two timestamps. The device must have reached both."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._host_time - earlier._host_time


class AsyncAllReduce:
    """Gives every rank the named numbers of every rank, in one all-reduce that the host does not wait for.

    Each rank writes its numbers into its own row of a table of zeros, so the sum of the tables has all rows. On GPUs
    the table travels over NCCL, in order with the training; a ring of hosts would take tens of milliseconds.
    """

    def __init__(
        self, world: World, host_fields: Mapping[str, Sequence[float]], device_fields: Mapping[str, Tensor]
    ) -> None:
        """Start the all-reduce. All ranks must give the same fields, with the same lengths.

        `device_fields` are vectors that the device may still be computing.
        """
        self._columns: dict[str, slice] = {}
        width = 0
        for name, values in [*host_fields.items(), *device_fields.items()]:
            self._columns[name] = slice(width, width + len(values))
            width += len(values)

        on_gpu = world.device.type == "cuda"
        host_numbers = [number for values in host_fields.values() for number in values]
        # This kernel precedes the upload, because the rehearsal's null GPU forgets an upload when a kernel follows it.
        device_numbers = torch.cat(list(device_fields.values())) if device_fields else None
        self._host_table = torch.zeros(world.size, width, dtype=torch.float64, pin_memory=on_gpu)
        self._host_table.numpy()[world.rank, : len(host_numbers)] = host_numbers
        table = self._host_table.to(world.device, non_blocking=True)  # On a CPU this is the same tensor.
        if device_numbers is not None:
            table[world.rank, len(host_numbers) :] = device_numbers

        self._cpu_handle = None
        if on_gpu:
            self._host_table.copy_(world.all_reduce_(table), non_blocking=True)
        elif world.size > 1:
            self._cpu_handle = dist.all_reduce(table, async_op=True)
        # On a GPU, this is when the summed table has reached the host.
        self.timestamp = DeviceTimestamp(world.device)
        self._fields: dict[str, np.ndarray] | None = None

    def wait(self) -> dict[str, np.ndarray]:
        """Return each field as an array of [ranks, values]. Only the first call waits."""
        if self._fields is None:
            if self._cpu_handle:
                self._cpu_handle.wait()
            self.timestamp.wait()
            table = self._host_table.numpy()
            self._fields = {name: table[:, columns] for name, columns in self._columns.items()}
        return self._fields
