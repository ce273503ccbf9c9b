"""Sums the gradients for a `LocalEngine`: over a rank's micro-batches, and then over the ranks.

Each parameter group has a list of buckets and one flat fp32 buffer of gradients.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gapsum.model.ops.main_grad import set_main_grad
from gapsum.training.engines.buckets import Bucket


class GradientAccumulator:
    """Adds the gradients of each backward pass to the flat fp32 buffers, and leaves no `.grad` behind."""

    def __init__(
        self,
        buckets_by_group: Sequence[Sequence[Bucket]],
        gradients: Sequence[Tensor],
        on_ready: Callable[[str], None],
    ) -> None:
        """`on_ready` gets a matrix's name when a backward pass has added all of that matrix's gradient."""
        # Each entry has a bucket's vectors, and the part of the buffer in which their gradients lie side by side.
        self._vector_runs: list[tuple[list[nn.Parameter], Tensor]] = []
        for buckets, buffer in zip(buckets_by_group, gradients, strict=True):
            for bucket in buckets:
                spans = bucket.spans()
                for name, matrix in bucket.matrices.items():
                    _accumulate_into(buffer[spans[name]].view_as(matrix), matrix, functools.partial(on_ready, name))
                if bucket.vectors:
                    vector_spans = [spans[name] for name in bucket.vectors]
                    totals = buffer[vector_spans[0].start : vector_spans[-1].stop]
                    self._vector_runs.append((list(bucket.vectors.values()), totals))

    def add_vector_gradients(self) -> None:
        """Add the gradients of all biases and norms after a backward pass, at once, to save hundreds of kernels."""
        for vectors, totals in self._vector_runs:
            gradients = [torch.zeros_like(vector) if vector.grad is None else vector.grad for vector in vectors]
            totals.add_(torch.cat([gradient.flatten() for gradient in gradients]))
        self.drop_vector_gradients()

    def drop_vector_gradients(self) -> None:
        """Clear the `.grad` of the biases and norms."""
        for vectors, _ in self._vector_runs:
            for vector in vectors:
                vector.grad = None


def _accumulate_into(total: Tensor, matrix: nn.Parameter, on_ready: Callable[[], None]) -> None:
    """Make each backward pass add the matrix's gradient to `total`, and then call `on_ready`.

    Some matmuls add to `total` themselves, as the matrix's `main_grad`. After the matrix's last use, autograd calls the
    hooks with the rest of the gradient, or with None if there is no rest.
    """

    def before_accumulating(gradient: Tensor | None) -> None:
        if gradient is None:
            on_ready()

    def after_accumulating(parameter: Tensor) -> None:
        if parameter.grad is not None:
            total.add_(parameter.grad)
            parameter.grad = None
            on_ready()

    set_main_grad(matrix, total)
    matrix.register_hook(before_accumulating)
    matrix.register_post_accumulate_grad_hook(after_accumulating)


@dataclass
class _BucketReduction:
    """The collective that sums one bucket's gradients over the ranks."""

    parameter_names: list[str]
    gradients: Tensor
    # This receives the rank's shard of the sum. With None, every rank gets the whole sum, in place.
    shard: Tensor | None
    # The position in the model of the parameter whose gradient is ready last, since the backward pass ends there.
    first_position: int
    # The parameters whose gradients the step's last backward pass has yet to add.
    awaited_names: set[str] = field(default_factory=set)
    # A replayed CUDA graph runs no hooks. It signals with this event that the bucket is ready.
    ready_event: torch.cuda.Event | None = None

    def start(self) -> dist.Work:
        """Launch the collective, and return its handle."""
        if self.shard is None:
            return dist.all_reduce(self.gradients, async_op=True)
        return dist.reduce_scatter_tensor(self.shard, self.gradients, async_op=True)

    def record_ready_event(self) -> None:
        self.ready_event = torch.cuda.Event(external=True)
        self.ready_event.record()


class GradientReducer:
    """Sums the gradients over the ranks once in a step, bucket by bucket, while the last backward pass still runs."""

    def __init__(
        self,
        model: nn.Module,
        buckets_by_group: Sequence[Sequence[Bucket]],
        gradients: Sequence[Tensor],
        gradient_shards: Sequence[Tensor] | None,
    ) -> None:
        """With `gradient_shards`, each rank gets only its shard of each bucket's sum, and gets it there."""
        position_in_model = {name: position for position, (name, _) in enumerate(model.named_parameters())}
        reductions = []
        for group_index, buckets in enumerate(buckets_by_group):
            for bucket in buckets:
                shard = bucket.of(gradient_shards[group_index], dist.get_world_size()) if gradient_shards else None
                # The vectors' gradients are added only after the backward pass, so their bucket is ready last.
                first_position = -1 if bucket.vectors else min(position_in_model[name] for name in bucket.matrices)
                bucket_gradients = bucket.of(gradients[group_index])
                reductions.append(_BucketReduction(list(bucket.parameters), bucket_gradients, shard, first_position))
        # All ranks must launch the collectives in one order. This is the order in which the buckets become ready.
        self._reductions = sorted(reductions, key=lambda reduction: -reduction.first_position)
        self._reduction_of = {name: reduction for reduction in reductions for name in reduction.parameter_names}
        self._handles: list[dist.Work] = []  # One for each reduction that was launched in this step.
        self._in_last_backward = False
        self._is_capturing = False
        # This stream waits for a graph's events, so that the stream which runs the graph need not.
        self._side_stream: torch.cuda.Stream | None = None

    @property
    def is_under_way(self) -> bool:
        """Whether a reduction has begun, and `finish` has not been called."""
        return self._in_last_backward or bool(self._handles)

    def reduce_during_next_backward(self) -> None:
        """Launch each bucket's collective as soon as the next backward pass, the step's last, has filled the bucket."""
        self._in_last_backward = True
        for reduction in self._reductions:
            reduction.awaited_names = set(reduction.parameter_names)

    def mark_ready(self, name: str) -> None:
        """Note that a backward pass has added all of a matrix's gradient."""
        if not self._in_last_backward:
            return
        reduction = self._reduction_of[name]
        reduction.awaited_names.remove(name)
        if reduction.awaited_names:
            return
        if self._is_capturing:
            reduction.record_ready_event()
        else:
            self._launch(only_ready=True)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Make the CUDA graph that is recorded in this context signal when each bucket is ready."""
        self.reduce_during_next_backward()
        self._is_capturing = True
        self._side_stream = torch.cuda.Stream()
        try:
            yield
            for reduction in self._reductions:
                if reduction.awaited_names:  # The bucket has vectors, or a matrix that got no gradient.
                    reduction.record_ready_event()
        finally:
            self._in_last_backward = self._is_capturing = False

    def reduce_during_replay(self) -> None:
        """Launch all collectives, each behind its event in the graph that was just replayed as the step's last pass."""
        with torch.cuda.stream(self._side_stream):
            for reduction in self._reductions:
                assert reduction.ready_event
                reduction.ready_event.wait()
                self._handles.append(reduction.start())

    def finish(self) -> None:
        """Launch the collectives that are left, and wait for all. On a GPU the stream waits, and the host does not."""
        self._launch(only_ready=False)
        for handle in self._handles:
            handle.wait()
        self._handles = []
        self._in_last_backward = False

    def _launch(self, only_ready: bool) -> None:
        """Launch the remaining collectives in order. With `only_ready`, stop at the first bucket that is not ready."""
        for reduction in self._reductions[len(self._handles) :]:
            if only_ready and reduction.awaited_names:
                return
            self._handles.append(reduction.start())
