"""Sums a rank's gradients over the micro-batches of a step, in flat fp32 buffers."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gapsum.model.ops.main_grad import set_main_grad
from gapsum.training.engines.buckets import Bucket


class GradientSums:
    def __init__(
        self, layouts: Sequence[Sequence[Bucket]], buffers: Sequence[Tensor], on_complete: Callable[[str], None]
    ) -> None:
        """Each group has its buckets and a buffer. `on_complete` hears when a pass has added all of a matrix's."""
        self._vectors: list[tuple[list[nn.Parameter], Tensor]] = []
        for buckets, buffer in zip(layouts, buffers, strict=True):
            for bucket in buckets:
                places = {name: place for name, _, place in bucket.places()}
                for name, matrix in bucket.matrices.items():
                    _sum_into(buffer[places[name]].view_as(matrix), matrix, functools.partial(on_complete, name))
                if names := list(bucket.vectors):
                    together = buffer[places[names[0]].start : places[names[-1]].stop]
                    self._vectors.append((list(bucket.vectors.values()), together))

    def end_pass(self) -> None:
        """Add the gradients of biases and norms. Each alone would take a kernel, and there are hundreds."""
        for vectors, total in self._vectors:
            gradients = [torch.zeros_like(vector) if vector.grad is None else vector.grad for vector in vectors]
            total.add_(torch.cat([gradient.flatten() for gradient in gradients]))
        self.forget_pass()

    def forget_pass(self) -> None:
        for vectors, _ in self._vectors:
            for vector in vectors:
                vector.grad = None


def _sum_into(total: Tensor, matrix: nn.Parameter, on_complete: Callable[[], None]) -> None:
    """Autograd calls the hooks after the matrix's last use, with whatever was not added to its `main_grad` already."""

    def before_accumulating(gradient: Tensor | None) -> None:
        if gradient is None:
            on_complete()

    def after_accumulating(parameter: Tensor) -> None:
        if parameter.grad is not None:
            total.add_(parameter.grad)
            parameter.grad = None
            on_complete()

    set_main_grad(matrix, total)
    matrix.register_hook(before_accumulating)
    matrix.register_post_accumulate_grad_hook(after_accumulating)
