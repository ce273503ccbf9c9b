"""Attention for T5 and BART, whose scores may have a bias by position, for which FlashAttention has no place."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import Packed
from gapsum.model.ops.attention import attend_plain
from gapsum.model.ops.dropout import draw_masks, drop_values, value_mask_shape


class Attending(ABC):
    """One kind of attention in a batch. It is prepared once, and serves all blocks of a stack."""

    def __init__(self, queries: Packed, keys: Packed) -> None:
        self.queries, self.keys = queries, keys

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float, dropout: float) -> Tensor:
        """The inputs and the result are each [tokens, heads * head size]."""
        query, key, value = (tensor.unflatten(1, (heads, -1)) for tensor in (query, key, value))
        (mask,) = draw_masks([value_mask_shape(self.keys, heads)], dropout, value.dtype, value.device)
        return self._attend(query, key, drop_values(value, mask), scale).flatten(1)

    @abstractmethod
    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


def attending(queries: Packed, keys: Packed, causal: bool = False, bias: Tensor | None = None) -> Attending:
    """`bias` is [1, heads, longest query, longest key]. A GPU needs few launches, and a CPU no wasted arithmetic."""
    return (_Padded if keys.tokens.is_cuda else _ByExample)(queries, keys, causal, bias)


class _Padded(Attending):
    def __init__(self, queries: Packed, keys: Packed, causal: bool, bias: Tensor | None) -> None:
        super().__init__(queries, keys)
        # Padding follows the tokens, so a causal mask hides it too.
        visible = _earlier_keys(keys) if causal else keys.visible()[:, None, None]
        # transformers gives T5's bias with the heads innermost, which no fused kernel takes.
        self._bias = torch.where(visible, 0.0 if bias is None else bias.contiguous(), -torch.inf)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sides = zip((self.queries, self.keys, self.keys), (query, key, value), strict=True)
        query, key, value = (side.padded(tensor).transpose(1, 2) for side, tensor in sides)
        mixed = functional.scaled_dot_product_attention(query, key, value, self._bias.to(query.dtype), scale=scale)
        return self.queries.unpadded(mixed.transpose(1, 2))


class _ByExample(Attending):
    def __init__(self, queries: Packed, keys: Packed, causal: bool, bias: Tensor | None) -> None:
        super().__init__(queries, keys)
        self._causal, self._biases = causal and bias is None, None
        if bias is not None:
            bias = torch.where(_earlier_keys(keys), bias.contiguous(), -torch.inf) if causal else bias.contiguous()
            sizes = zip(queries.lengths, keys.lengths, strict=True)
            self._biases = [bias[..., :rows, :columns] for rows, columns in sizes]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return attend_plain(query, key, value, self.queries, self.keys, self._causal, scale, self._biases)


def _earlier_keys(keys: Packed) -> Tensor:
    return torch.ones(1, 1, keys.longest, keys.longest, dtype=torch.bool, device=keys.tokens.device).tril()
