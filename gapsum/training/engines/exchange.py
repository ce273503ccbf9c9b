"""Sums the gradients over the ranks, once in a step, while the last backward pass still runs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gapsum.training.engines.buckets import Bucket


@dataclass
class _Transfer:
    """The reduction of one bucket."""

    names: list[str]
    gradients: Tensor
    # Where this rank's shard of the sum goes. None if every rank needs all of it.
    own_sum: Tensor | None
    awaited: set[str] = field(default_factory=set)
    # A CUDA graph runs no hooks, and signals with this that the bucket is complete.
    complete: torch.cuda.Event | None = None

    def start(self) -> Any:
        if self.own_sum is None:
            return dist.all_reduce(self.gradients, async_op=True)
        return dist.reduce_scatter_tensor(self.own_sum, self.gradients, async_op=True)

    def signal(self) -> None:
        self.complete = torch.cuda.Event(external=True)
        self.complete.record()


class Exchange:
    def __init__(
        self,
        model: nn.Module,
        layouts: Sequence[Sequence[Bucket]],
        gradients: Sequence[Tensor],
        own_sums: Sequence[Tensor] | None,
    ) -> None:
        """Each group has its buckets, a flat buffer of gradients, and if it is sharded one for this rank's sums."""
        places = {name: place for place, (name, _) in enumerate(model.named_parameters())}
        completed = []
        for group, buckets in enumerate(layouts):
            for bucket in buckets:
                own_sum = bucket.of(own_sums[group], dist.get_world_size()) if own_sums else None
                transfer = _Transfer(list(bucket.parameters), bucket.of(gradients[group]), own_sum)
                # A bucket is complete when its earliest layer is. Vectors are added only after the pass.
                earliest = -1 if bucket.vectors else min(places[name] for name in bucket.matrices)
                completed.append((earliest, transfer))
        # Every rank must send them in one order.
        self._transfers = [transfer for _, transfer in sorted(completed, key=lambda pair: -pair[0])]
        self._transfer_of = {name: transfer for transfer in self._transfers for name in transfer.names}
        self._armed = self._capturing = False
        self._started: list[Any] = []
        # Waits for a graph's signals, so that the stream which runs the graph need not.
        self._side_stream: torch.cuda.Stream | None = None

    def arm(self) -> None:
        """The next backward pass is the step's last."""
        self._armed = True
        for transfer in self._transfers:
            transfer.awaited = set(transfer.names)

    def gradient_is_complete(self, name: str) -> None:
        if self._armed:
            transfer = self._transfer_of[name]
            transfer.awaited.remove(name)
            if transfer.awaited:
                return
            if self._capturing:
                transfer.signal()
            else:
                self._start(only_complete=True)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Enter this around the pass that a CUDA graph records."""
        self.arm()
        self._capturing, self._side_stream = True, torch.cuda.Stream()
        try:
            yield
            for transfer in self._transfers:
                if transfer.awaited:  # It has vectors, or a matrix without a gradient.
                    transfer.signal()
        finally:
            self._armed = self._capturing = False

    def follow_graph(self) -> None:
        """The step's last pass has just been launched as that graph."""
        with torch.cuda.stream(self._side_stream):
            for transfer in self._transfers:
                assert transfer.complete
                transfer.complete.wait()
                self._started.append(transfer.start())

    def finish(self) -> None:
        """Send the buckets that are left, and wait for all."""
        self._start(only_complete=False)
        for work in self._started:
            work.wait()
        self._armed, self._started = False, []

    def _start(self, only_complete: bool) -> None:
        for transfer in self._transfers[len(self._started) :]:
            if only_complete and transfer.awaited:
                return
            self._started.append(transfer.start())
