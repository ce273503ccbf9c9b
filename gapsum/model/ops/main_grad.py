"""These operations add the gradients of large weights straight to the step's fp32 sum.

Autograd would write each gradient to a new tensor, which a second kernel would then add to the sum. Instead, an engine
may give a parameter that sum as its `main_grad`, as in Megatron-LM. The operations here then add to it in their
backward pass, and give autograd no gradient for the parameter. Without a `main_grad` they are the ordinary ones.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def set_main_grad(weight: Any, gradient_sum: Tensor | None) -> None:
    """Give the weight a sum to add its gradients to. With None, autograd gets its gradients as usual."""
    weight.main_grad = gradient_sum


def main_grad_of(weight: Tensor) -> Tensor | None:
    """Return the sum that the weight's gradient may be added to, if it has one and gradients are being computed."""
    return getattr(weight, "main_grad", None) if torch.is_grad_enabled() else None


def add_matmul_(total: Tensor, left: Tensor, right: Tensor, compiled: bool) -> Tensor:
    """Add left @ right to `total`, which may have a wider dtype than they have.

    cuBLAS can add a bf16 matmul to an fp32 tensor in one kernel. Only compiled runs use that, since only they compare
    its result with the plain one before training.
    """
    if left.dtype == total.dtype:
        return total.addmm_(left, right)
    if compiled and left.is_cuda:
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.add_(left @ right)


def embedding_lookup(tokens: Tensor, embedding: Tensor, padding_token: int | None) -> Tensor:
    """Return the tokens' rows of an embedding matrix. The row of `padding_token` gets no gradient."""
    main_grad = main_grad_of(embedding)
    if main_grad is None:
        return functional.embedding(tokens, embedding, padding_token)
    return _EmbeddingLookup.apply(embedding, tokens, padding_token, main_grad)


class _EmbeddingLookup(torch.autograd.Function):
    """The backward pass touches only the rows that were read, whereas autograd would fill and add a whole matrix."""

    @staticmethod
    def forward(ctx: Any, embedding: Tensor, tokens: Tensor, padding_token: int | None, main_grad: Tensor) -> Tensor:
        ctx.tokens, ctx.padding_token, ctx.main_grad = tokens, padding_token, main_grad
        return embedding.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        gradient = gradient.to(ctx.main_grad.dtype)
        if ctx.padding_token is not None:
            gradient = gradient.masked_fill((ctx.tokens == ctx.padding_token)[:, None], 0)
        ctx.main_grad.index_add_(0, ctx.tokens, gradient)
        return None, None, None, None
