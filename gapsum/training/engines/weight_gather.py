"""Gives every rank the updated weights, bucket by bucket, while the next forward pass already runs."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gapsum.training.engines.buckets import Bucket


def is_block(module: nn.Module) -> bool:
    """Return whether the model has marked this module as a unit whose weights are gathered together."""
    return getattr(module, "needs_all_weights_gathered", False)


@dataclass(eq=False)
class _BucketGather:
    """The all-gather of one bucket's weights."""

    weights: Tensor
    shard: Tensor
    # Only a GPU has this event. It is external, so that a CUDA graph can wait for it anew in every replay.
    arrived_event: torch.cuda.Event | None
    handle: Any = None
    must_wait: bool = False

    def start(self, side_stream: torch.cuda.Stream | None) -> None:
        """Launch the all-gather."""
        self.handle = dist.all_gather_into_tensor(self.weights, self.shard, async_op=True)
        self.must_wait = True
        if self.arrived_event:
            with torch.cuda.stream(side_stream):
                self.handle.wait()
                self.arrived_event.record()

    def wait(self) -> None:
        """Wait for the weights, once after each start. On a GPU the current stream waits, and the host does not."""
        if not self.must_wait:
            return
        if self.arrived_event:
            self.arrived_event.wait()
        else:
            self.handle.wait()
        self.must_wait = False


class WeightGatherer:
    """Gathers the bf16 weights from the ranks' fp32 shards after each update.

    Each block of the model waits for its own buckets. All other weights are awaited before the forward pass.
    """

    def __init__(
        self,
        model: nn.Module,
        buckets_by_group: Sequence[Sequence[Bucket]],
        weights: Sequence[Tensor],
        master_shards: Sequence[Tensor],
    ) -> None:
        """Each group has its buckets, the flat weights that the model uses, and this rank's shards in fp32."""
        on_gpu = weights[0].is_cuda
        self._side_stream = torch.cuda.Stream() if on_gpu else None
        self._master_shards = [shards.detach() for shards in master_shards]
        self._rounded_shards = [torch.empty_like(shards, dtype=weights[0].dtype) for shards in self._master_shards]
        self._weights_are_stale = False

        self._gather_of: dict[Tensor, _BucketGather] = {}
        for buckets, flat_weights, shards in zip(buckets_by_group, weights, self._rounded_shards, strict=True):
            for bucket in buckets:
                arrived_event = torch.cuda.Event(external=True) if on_gpu else None
                gather = _BucketGather(bucket.of(flat_weights), bucket.of(shards, dist.get_world_size()), arrived_event)
                self._gather_of |= dict.fromkeys(bucket.parameters.values(), gather)

        for block in filter(is_block, model.modules()):
            block.register_forward_pre_hook(functools.partial(_wait_for, self._gathers_of(block.parameters())))
        outside_blocks = _parameters_outside_blocks(model)
        self._needed_first = self._gathers_of(outside_blocks)
        # The gathers are launched in the order in which the forward pass needs them.
        self._gathers = self._gathers_of([*outside_blocks, *model.parameters()])

    def _gathers_of(self, parameters: Iterable[Tensor]) -> list[_BucketGather]:
        """Return the gathers that bring these parameters, each once and in order. Frozen parameters have none."""
        gathers = (self._gather_of[parameter] for parameter in parameters if parameter in self._gather_of)
        return list(dict.fromkeys(gathers))

    def masters_changed(self) -> None:
        """Round the new fp32 shards to bf16, for the next `before_forward` to send.

        Nothing is sent yet, because NCCL works in order and the step's small collectives must go first.
        """
        _wait_for(self._gathers)  # They read the shards that are overwritten here.
        for rounded, master in zip(self._rounded_shards, self._master_shards, strict=True):
            rounded.copy_(master)
        self._weights_are_stale = True

    def before_forward(self) -> None:
        """Launch the gathers if the weights have changed, and wait for those outside the blocks.

        All ranks must call this.
        """
        if self._weights_are_stale:
            for gather in self._gathers:
                gather.start(self._side_stream)
            self._weights_are_stale = False
        _wait_for(self._needed_first)

    def finish(self) -> None:
        """Gather and wait for all weights. All ranks must call this."""
        self.before_forward()
        _wait_for(self._gathers)

    def before_capture(self) -> None:
        """Make the blocks wait once more, so that a CUDA graph records their waits."""
        self.finish()
        for gather in self._gathers:
            gather.must_wait = gather not in self._needed_first


def _wait_for(gathers: Iterable[_BucketGather], *hook_arguments: Any) -> None:
    """Wait for each of the gathers. This also serves as a forward pre-hook, whose arguments it ignores."""
    for gather in gathers:
        gather.wait()


def _parameters_outside_blocks(module: nn.Module) -> list[nn.Parameter]:
    if is_block(module):
        return []
    parameters = list(module.parameters(recurse=False))
    for child in module.children():
        parameters += _parameters_outside_blocks(child)
    return parameters
