"""Sums whole gradients over the ranks, once in a step, while the last backward pass still runs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gapsum.training.task import Group

_BUCKET_NUMBERS = 16_000_000


@dataclass
class _Bucket:
    gradients: Tensor
    names: list[str]
    awaited: int = 0
    # A CUDA graph runs no hooks, and signals with this that the bucket is complete.
    complete: torch.cuda.Event | None = None


class Exchange:
    def __init__(self, model: nn.Module, groups: Sequence[Group], gradients: Sequence[Tensor]) -> None:
        """`gradients` has a flat buffer for each group, in the order of its parameters."""
        places = {name: place for place, (name, _) in enumerate(model.named_parameters())}
        # Every rank must send them in one order. A bucket is ready when the earliest layer in it is.
        buckets = (bucket for group, flat in zip(groups, gradients, strict=True) for bucket in _buckets(group, flat))
        self._buckets = sorted(buckets, key=lambda bucket: -min(places[name] for name in bucket.names))
        self._armed = self._capturing = False
        self._sent: list[Any] = []
        for bucket in self._buckets:
            for name in bucket.names:
                model.get_parameter(name).register_post_accumulate_grad_hook(functools.partial(self._arrived, bucket))

    def arm(self) -> None:
        """The next backward pass is the step's last."""
        self._armed = True
        for bucket in self._buckets:
            bucket.awaited = len(bucket.names)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Around the pass that a CUDA graph records."""
        self.arm()
        self._capturing, self._beside = True, torch.cuda.Stream()
        try:
            yield
            for bucket in self._buckets:
                if bucket.awaited:  # One of its parameters has no gradient.
                    _signal(bucket)
        finally:
            self._armed = self._capturing = False

    def follow_graph(self) -> None:
        """The step's last pass has just been launched as that graph."""
        with torch.cuda.stream(self._beside):
            for bucket in self._buckets:
                assert bucket.complete
                bucket.complete.wait()
                self._sent.append(dist.all_reduce(bucket.gradients, async_op=True))

    def finish(self) -> None:
        """Also sends the buckets of parameters that had no gradient."""
        self._send(only_ready=False)
        for work in self._sent:
            work.wait()
        self._armed, self._sent = False, []

    def _arrived(self, bucket: _Bucket, _: Tensor) -> None:
        if self._armed:
            bucket.awaited -= 1
            if not bucket.awaited:
                _signal(bucket) if self._capturing else self._send(only_ready=True)

    def _send(self, only_ready: bool) -> None:
        for bucket in self._buckets[len(self._sent) :]:
            if only_ready and bucket.awaited:
                return
            self._sent.append(dist.all_reduce(bucket.gradients, async_op=True))


def _signal(bucket: _Bucket) -> None:
    bucket.complete = torch.cuda.Event(external=True)
    bucket.complete.record()


def _buckets(group: Group, gradients: Tensor) -> list[_Bucket]:
    buckets, names, start, end = [], [], 0, 0
    for count, (name, parameter) in enumerate(group.parameters.items(), 1):
        names.append(name)
        end += parameter.numel()
        if end - start >= _BUCKET_NUMBERS or count == len(group.parameters):
            buckets.append(_Bucket(gradients[start:end], names))
            names, start = [], end
    return buckets
