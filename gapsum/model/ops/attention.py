"""Attention within each example of a packed batch. Queries, keys and values are [tokens, heads, head size].

The kernels know nothing of dropout. A block drops values before it calls them, which removes a key from all queries
of a head at once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import Packed

_CAUSAL_WINDOW = (-1, 0)


def attend(query: Tensor, key: Tensor, value: Tensor, queries: Packed, keys: Packed, causal: bool) -> Tensor:
    """Compute softmax(Q Kᵀ / √d) V for each example alone."""
    if not causal:
        queries = queries.facing_source()
    if queries.fused_attention:
        return attend_fused(query, key, value, queries, keys, causal)
    return (_attend_uncompiled if queries.compiled else attend_plain)(query, key, value, queries, keys, causal)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, queries: Packed, keys: Packed, causal: bool) -> Tensor:
    """Run all examples in one call of FlashAttention, which needs a GPU and bf16."""
    from torch.nn.attention.varlen import varlen_attn  # It imports the compiler, which takes seconds.

    # A window that reaches every key changes no result. Without one, torch 2.14 would take cuDNN's kernel, which plans
    # anew for every shape, and before cuDNN 9.25 does not support the empty examples that fill a static shape.
    reach = max(queries.longest, keys.longest)
    window = _CAUSAL_WINDOW if causal else (reach, reach)
    boundaries, longest = (queries.boundaries, keys.boundaries), (queries.longest, keys.longest)
    output = varlen_attn(query, key, value, *boundaries, *longest, window_size=window)
    assert isinstance(output, Tensor)
    return output


def attend_plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packed,
    keys: Packed,
    causal: bool,
    scale: float | None = None,
    biases: Sequence[Tensor | None] | None = None,
) -> Tensor:
    """Run the examples one after another, on any device. `biases` has what is added to each example's scores."""
    # split() has one gradient for all parts; a slice for each example would fill a whole tensor each time.
    examples = zip(
        query.transpose(0, 1)[None].split(queries.lengths, dim=2),
        key.transpose(0, 1)[None].split(keys.lengths, dim=2),
        value.transpose(0, 1)[None].split(keys.lengths, dim=2),
        biases or [None] * len(queries.lengths),
        strict=True,
    )
    outputs = [functional.scaled_dot_product_attention(*example, is_causal=causal, scale=scale) for example in examples]
    return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])


# The loop follows the examples' lengths, so the compiler would start anew for every batch. This form of
# `torch.compiler.disable` imports the compiler only when it is called.
_attend_uncompiled = torch._disable_dynamo(attend_plain)
