"""Hands every rank the updated weights, bucket by bucket, while the next forward pass already runs."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gapsum.training.engines.buckets import Bucket


@dataclass(eq=False)
class _Transfer:
    """The all-gather of one bucket."""

    weights: Tensor
    own_shard: Tensor
    # On a GPU. It is external, so that a CUDA graph can wait for it anew in every replay.
    arrived: torch.cuda.Event | None
    work: Any = None
    is_awaited: bool = False

    def start(self, side_stream: torch.cuda.Stream | None) -> None:
        self.work, self.is_awaited = dist.all_gather_into_tensor(self.weights, self.own_shard, async_op=True), True
        if self.arrived:
            with torch.cuda.stream(side_stream):
                self.work.wait()
                self.arrived.record()

    def wait(self) -> None:
        """On a GPU it is the current stream that waits, and not the host."""
        if self.is_awaited:
            (self.arrived or self.work).wait()
            self.is_awaited = False


class WeightGather:
    """A block that is `gathered_whole` waits for its own buckets. All other weights are awaited before the pass."""

    def __init__(
        self,
        model: nn.Module,
        layouts: Sequence[Sequence[Bucket]],
        weights: Sequence[Tensor],
        masters: Sequence[Tensor],
    ) -> None:
        """Each group has its buckets, the flat weights that the model uses, and this rank's shards in fp32."""
        on_gpu = weights[0].is_cuda
        self._side_stream = torch.cuda.Stream() if on_gpu else None
        self._masters = [master.detach() for master in masters]
        self._rounded = [torch.empty_like(master, dtype=weights[0].dtype) for master in self._masters]
        transfer_of: dict[Tensor, _Transfer] = {}
        for buckets, flat, rounded in zip(layouts, weights, self._rounded, strict=True):
            for bucket in buckets:
                arrived = torch.cuda.Event(external=True) if on_gpu else None
                transfer = _Transfer(bucket.of(flat), bucket.of(rounded, dist.get_world_size()), arrived)
                transfer_of |= dict.fromkeys(bucket.parameters.values(), transfer)

        def transfers_of(parameters: Iterable[Tensor]) -> list[_Transfer]:
            return list(dict.fromkeys(transfer_of[parameter] for parameter in parameters if parameter in transfer_of))

        for module in model.modules():
            if getattr(module, "gathered_whole", False):
                module.register_forward_pre_hook(functools.partial(_wait_for, transfers_of(module.parameters())))
        outside_blocks = _outside_blocks(model)
        self._needed_first = transfers_of(outside_blocks)
        self._transfers = transfers_of([*outside_blocks, *model.parameters()])
        self._is_stale = False

    def masters_changed(self) -> None:
        """Nothing is sent before it is needed: NCCL works in order, and the step's small exchanges must go first."""
        _wait_for(self._transfers)  # They read the shards that are overwritten here.
        for rounded, master in zip(self._rounded, self._masters, strict=True):
            rounded.copy_(master)
        self._is_stale = True

    def before_pass(self) -> None:
        """All ranks must call this, and `finish` too."""
        if self._is_stale:
            for transfer in self._transfers:
                transfer.start(self._side_stream)
            self._is_stale = False
        _wait_for(self._needed_first)

    def finish(self) -> None:
        """Wait for all weights."""
        self.before_pass()
        _wait_for(self._transfers)

    def before_capture(self) -> None:
        """Make the blocks wait once more, so that a CUDA graph records their waits."""
        self.finish()
        for transfer in self._transfers:
            transfer.is_awaited = transfer not in self._needed_first


def _wait_for(transfers: Iterable[_Transfer], *_: Any) -> None:
    for transfer in transfers:
        transfer.wait()


def _outside_blocks(module: nn.Module) -> list[nn.Parameter]:
    if getattr(module, "gathered_whole", False):
        return []
    below = (parameter for child in module.children() for parameter in _outside_blocks(child))
    return [*module.parameters(recurse=False), *below]
