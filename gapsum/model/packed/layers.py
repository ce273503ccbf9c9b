"""What the blocks of a packed network are made with: dropout, stacked weights, compiling and recomputing."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gapsum.model.loss import compute_type
from gapsum.model.packing import Packed


class _ScaleByExample(torch.autograd.Function):
    """x * scale[example], without keeping the expanded scale for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, example: Tensor) -> Tensor:
        ctx.save_for_backward(scale, example)
        return scale.index_select(0, example).mul_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        scale, example = ctx.saved_tensors
        return scale.index_select(0, example).mul_(gradient), None, None


def shared_dropout(x: Tensor, packed: Packed, rate: float, scale: Tensor | None = None) -> Tensor:
    """Dropout with one mask for all positions of an example, as in the original PEGASUS. `scale` is such a mask."""
    if not rate:
        return x
    if scale is None:
        scale = functional.dropout(x.new_ones(len(packed.boundaries) - 1, x.shape[-1]), rate)
    if packed.compiled:  # The compiler fuses the look-up into its neighbours.
        return x * scale[packed.example]
    return _ScaleByExample.apply(x, scale, packed.example)


class _Stacked(torch.autograd.Function):
    """Matrices that follow each other in memory, as one matrix."""

    @staticmethod
    def forward(ctx: Any, *matrices: Tensor) -> Tensor:
        ctx.count, (rows, columns) = len(matrices), matrices[0].shape
        return matrices[0].detach().as_strided((ctx.count * rows, columns), (columns, 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.chunk(ctx.count)


def _weight_of(projection: Any) -> Tensor:
    """Reading `.weight` alone would pass an adapter by."""
    if hasattr(projection, "get_delta_weight"):
        return projection.weight + projection.get_delta_weight("default")
    return projection.weight


def stacked_weights(*projections: nn.Linear) -> Tensor:
    """Without a copy where the weights are neighbours in a flat buffer, as the engines keep them."""
    weights = list(map(_weight_of, projections))
    first = weights[0]
    neighbours = all(
        weight.untyped_storage() is first.untyped_storage()
        and weight.storage_offset() == first.storage_offset() + index * first.numel()
        for index, weight in enumerate(weights)
    )
    return _Stacked.apply(*weights) if neighbours else torch.cat(weights)


class PackedBlock(nn.Module, ABC):
    # ZeRO-3 must gather the block's weights together, as `stacked` reads them outside their modules.
    gathered_whole = True
    recompute = False

    def forward(
        self, x: Tensor, packed: Packed, dropout: float, memory: Tensor | None, source: Packed | None
    ) -> Tensor:
        weights, masks = self.stacked(), None
        if packed.static and dropout:
            # Drawn outside the compiled code, so that it can be held to the plain result with the same masks.
            ones = x.new_ones(len(packed.boundaries) - 1, sum(self.mask_widths()), dtype=compute_type(weights[0]))
            masks = functional.dropout(ones, dropout)
        compute = _compiled(type(self).compute) if packed.compiled else type(self).compute
        given = self, x, weights, masks, packed, dropout, memory, source
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(compute, *given, use_reentrant=False)
        return compute(*given)

    @abstractmethod
    def stacked(self) -> list[Tensor]:
        """The `stacked_weights` that `compute` needs."""

    @abstractmethod
    def mask_widths(self) -> list[int]:
        """Of the dropout masks that `compute` gets side by side, with a row for each example."""

    @abstractmethod
    def compute(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        masks: Tensor | None,
        packed: Packed,
        dropout: float,
        memory: Tensor | None,
        source: Packed | None,
    ) -> Tensor:
        """The part that is compiled. A decoder's block gets the encoder's output as `memory`."""

    @abstractmethod
    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Of a decoder's attention to the source, each [tokens, heads, head size]."""


@functools.cache
def _compiled(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """All blocks of a kind share a graph, and only batches of one static shape come here."""
    return torch.compile(compute, dynamic=False)


def recompute_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PackedBlock):
            module.recompute = True
