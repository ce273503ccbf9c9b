"""T5 and BART use this attention on packed batches. It supports T5's position bias, which FlashAttention does not."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import PackedSequences
from gapsum.model.ops.attention import attend_plain
from gapsum.model.ops.dropout import draw_masks, drop_values, value_mask_shape


class PreparedAttention(ABC):
    """This is one kind of attention in one batch. Its masks are made once, and serve all blocks of a stack."""

    def __init__(self, queries: PackedSequences, keys: PackedSequences) -> None:
        self.queries = queries
        self.keys = keys

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float, dropout: float) -> Tensor:
        """Attend within each example. The inputs and the result are each [tokens, heads * head size]."""
        query, key, value = (tensor.unflatten(1, (heads, -1)) for tensor in (query, key, value))
        (mask,) = draw_masks([value_mask_shape(self.keys, heads)], dropout, value.dtype, value.device)
        return self._attend(query, key, drop_values(value, mask), scale).flatten(1)

    @abstractmethod
    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend within each example. The inputs and the result are each [tokens, heads, head size]."""


def prepare_attention(
    queries: PackedSequences, keys: PackedSequences, causal: bool = False, bias: Tensor | None = None
) -> PreparedAttention:
    """Return the attention that suits the device. `bias` is [1, heads, longest query, longest key]."""
    if bias is not None:  # transformers gives T5's bias with the heads innermost, which no fused kernel takes.
        bias = bias.contiguous()
    if keys.tokens.is_cuda:
        return _PaddedAttention(queries, keys, causal, bias)
    return _PerExampleAttention(queries, keys, causal, bias)


class _PaddedAttention(PreparedAttention):
    """This pads the batch and attends in one kernel, since a GPU needs few launches."""

    def __init__(self, queries: PackedSequences, keys: PackedSequences, causal: bool, bias: Tensor | None) -> None:
        super().__init__(queries, keys)
        # The padding follows the tokens, so a causal mask hides it too.
        mask = _causal_mask(keys) if causal else keys.attention_mask()[:, None, None]
        self._bias = torch.where(mask, 0.0 if bias is None else bias, -torch.inf)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query = self.queries.padded(query).transpose(1, 2)  # [examples, heads, longest, head size]
        key = self.keys.padded(key).transpose(1, 2)
        value = self.keys.padded(value).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(query, key, value, self._bias.to(query.dtype), scale=scale)
        return self.queries.unpadded(attended.transpose(1, 2))


class _PerExampleAttention(PreparedAttention):
    """This attends in one example after another, since a CPU should waste no arithmetic on padding."""

    def __init__(self, queries: PackedSequences, keys: PackedSequences, causal: bool, bias: Tensor | None) -> None:
        super().__init__(queries, keys)
        # The kernel takes either a bias or the causal flag, so a causal mask becomes part of any bias.
        self._causal = causal and bias is None
        self._biases = None
        if bias is not None:
            if causal:
                bias = torch.where(_causal_mask(keys), bias, -torch.inf)
            lengths = zip(queries.lengths, keys.lengths, strict=True)
            self._biases = [bias[..., :query_length, :key_length] for query_length, key_length in lengths]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return attend_plain(query, key, value, self.queries, self.keys, self._causal, scale, self._biases)


def _causal_mask(keys: PackedSequences) -> Tensor:
    """Return the mask [1, 1, longest, longest] that is True where a query may see a key."""
    return torch.ones(1, 1, keys.longest, keys.longest, dtype=torch.bool, device=keys.tokens.device).tril()
