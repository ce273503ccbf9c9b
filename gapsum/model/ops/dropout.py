"""This dropout shares each mask among many values, so the masks are far smaller than the activations.

A mask holds 0 for what is dropped and 1 / (1 - rate) for the rest. None stands for no dropout.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import PackedSequences

Shape = tuple[int, ...]


def draw_masks(shapes: Sequence[Shape], rate: float, dtype: torch.dtype, device: torch.device) -> list[Tensor | None]:
    """Draw a mask of each shape, all in one kernel."""
    if not rate:
        return [None] * len(shapes)
    sizes = [math.prod(shape) for shape in shapes]
    flat = functional.dropout(torch.ones(sum(sizes), dtype=dtype, device=device), rate)
    return [mask.view(shape) for mask, shape in zip(flat.split(sizes), shapes, strict=True)]


def feature_mask_shape(packed: PackedSequences, features: int) -> Shape:
    """Return the shape [examples, features].

    All tokens of an example lose the same features, as in the original code of PEGASUS and of T5.
    """
    examples = len(packed.boundaries) - 1
    return examples, features


def value_mask_shape(keys: PackedSequences, heads: int) -> Shape:
    """Return the shape [tokens, heads, 1].

    This is attention's dropout: each head loses the values of some keys, for all of its queries.
    """
    return len(keys.tokens), heads, 1


def drop_features(x: Tensor, packed: PackedSequences, mask: Tensor | None) -> Tensor:
    """Apply a mask of `feature_mask_shape` to [tokens, features]."""
    if mask is None:
        return x
    if packed.compiled:  # The compiler fuses the indexing into the neighbouring kernels.
        return x * mask[packed.example]
    return _ScaleByExample.apply(x, mask.to(x.dtype), packed.example)


def drop_values(value: Tensor, mask: Tensor | None) -> Tensor:
    """Apply a mask of `value_mask_shape` to [tokens, heads, head size]."""
    return value if mask is None else value * mask


def shared_dropout(x: Tensor, packed: PackedSequences, rate: float) -> Tensor:
    """Draw a mask for the features of `x`, which is [tokens, features], and apply it."""
    (mask,) = draw_masks([feature_mask_shape(packed, x.shape[-1])], rate, x.dtype, x.device)
    return drop_features(x, packed, mask)


class _ScaleByExample(torch.autograd.Function):
    """This computes x * scale[example], without saving the expanded scale for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, example: Tensor) -> Tensor:
        ctx.save_for_backward(scale, example)
        return scale.index_select(0, example).mul_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        scale, example = ctx.saved_tensors
        return scale.index_select(0, example).mul_(gradient), None, None
