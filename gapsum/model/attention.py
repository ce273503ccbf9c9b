"""Attention within each example of a packed batch. Queries, keys and values are [tokens, heads, head size]."""

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model import cudnn
from gapsum.model.packing import Packed


def attend(
    query: Tensor, key: Tensor, value: Tensor, queries: Packed, keys: Packed, causal: bool, dropout: float
) -> Tensor:
    """softmax(Q Kᵀ / √d) V, for each example alone."""
    if not causal:
        queries = queries.facing_source()
    if queries.kernel != "plain":
        return attend_fused(query, key, value, queries, keys, causal, dropout)
    return (_attend_uncompiled if queries.compiled else attend_plain)(query, key, value, queries, keys, causal, dropout)


def attend_fused(
    query: Tensor, key: Tensor, value: Tensor, queries: Packed, keys: Packed, causal: bool, dropout: float
) -> Tensor:
    sizes = queries.boundaries, keys.boundaries, queries.longest, keys.longest
    if queries.kernel == "cudnn":
        return cudnn.attention(query, key, value, *sizes, dropout, causal)[0]
    # The public varlen_attn wraps this operator but does not pass on its dropout.
    return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, dropout, causal, False)[0]


def attend_plain(
    query: Tensor, key: Tensor, value: Tensor, queries: Packed, keys: Packed, causal: bool, dropout: float
) -> Tensor:
    if dropout:
        query = query * query.shape[-1] ** -0.5
    # split() has one gradient for all parts; a slice for each example would fill a whole tensor each time.
    examples = zip(
        query.transpose(0, 1).split(queries.lengths, dim=1),
        key.transpose(0, 1).split(keys.lengths, dim=1),
        value.transpose(0, 1).split(keys.lengths, dim=1),
        strict=True,
    )
    if not dropout:
        outputs = [
            functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]
            for q, k, v in examples
        ]
    else:
        # One mask for all examples and heads, as in the original PEGASUS.
        keep = functional.dropout(query.new_ones(queries.longest, keys.longest), dropout)
        bias = torch.full_like(keep, -torch.inf).triu(1) if causal else None
        outputs = []
        for q, k, v in examples:
            rows, columns = q.shape[1], k.shape[1]
            scores = torch.bmm(q, k.mT) if bias is None else torch.baddbmm(bias[:rows, :columns], q, k.mT)
            outputs.append(torch.bmm(scores.softmax(-1) * keep[:rows, :columns], v))
    return torch.cat([output.transpose(0, 1) for output in outputs])


# The loop follows the examples' lengths, so the compiler would start anew for every batch. This form of
# `torch.compiler.disable` imports the compiler only when it is called.
_attend_uncompiled = torch._disable_dynamo(attend_plain)
