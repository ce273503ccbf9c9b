"""cuDNN's variable-length attention, with the dropout and the causal mask that torch's `varlen_attn` keeps from it.

The compiler knows no shapes for torch's own operators, so they are wrapped.
"""

from typing import Any

import torch
from torch import Tensor


def is_offered(device: torch.device, head_size: int) -> bool:
    """Where torch itself uses it for packed batches."""
    if device.type != "cuda" or torch.version.hip or torch.__version__ < "2.14" or head_size % 8:
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10) and (torch.backends.cudnn.version() or 0) >= 91800


@torch.library.custom_op("gapsum::cudnn_attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_boundaries: Tensor,
    key_boundaries: Tensor,
    longest_query: int,
    longest_key: int,
    dropout: float,
    causal: bool,
) -> list[Tensor]:
    """The output, and what the backward pass needs: the log-normalizers [heads, tokens], a seed and an offset."""
    sizes = query_boundaries, key_boundaries, longest_query, longest_key
    results = torch.ops.aten._cudnn_attention_forward(query, key, value, None, *sizes, True, dropout, causal)
    return [results[0].contiguous(), results[1], results[6], results[7]]


@torch.library.custom_op("gapsum::cudnn_attention_backward", mutates_args=())
def _gradients(
    tensors: list[Tensor], longest_query: int, longest_key: int, dropout: float, causal: bool
) -> list[Tensor]:
    gradient, query, key, value, query_boundaries, key_boundaries, *results = tensors
    sizes = query_boundaries, key_boundaries, longest_query, longest_key
    found = torch.ops.aten._cudnn_attention_backward(
        gradient, query, key, value, *results, None, *sizes, dropout, causal
    )
    return [tensor.contiguous() for tensor in found]


@attention.register_fake
def _attention_shapes(query: Tensor, *_: Any) -> list[Tensor]:
    normalizers = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    return [query.new_empty(query.shape), normalizers, *(query.new_empty((), dtype=torch.int64) for _ in range(2))]


@_gradients.register_fake
def _gradient_shapes(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[1:4]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *_gradients([gradients[0].contiguous(), *ctx.saved_tensors], *ctx.options), *[None] * 6


attention.register_autograd(_backward, setup_context=_remember)
