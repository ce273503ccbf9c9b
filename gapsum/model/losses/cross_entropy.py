"""The LM head and the cross-entropy are fused here, so that the logits of a whole micro-batch never exist at once.

With a large vocabulary, the logits [tokens, vocabulary] would be the largest tensor of training. So the tokens are
taken in chunks. For each chunk, one matmul gives the logits, the loss and its gradient are computed from them, and
two more matmuls carry that gradient on to the decoder's states and to the embedding matrix, which is the head's weight.
The next chunk then overwrites the logits. The backward pass has only to scale the two finished gradients.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import IGNORE_INDEX
from gapsum.model.memory import LOGITS_PER_CHUNK
from gapsum.model.ops.linear import matmul_dtype
from gapsum.model.ops.main_grad import add_matmul_, main_grad_of

# The vocabulary is padded to a multiple of this. Tensor cores need aligned rows, and PEGASUS's 96,103 is odd.
# A CPU writes aligned rows of logits a third faster.
_ALIGNMENT = 128


class _LossInputs(NamedTuple):
    """These are the inputs of the loss that get no gradient."""

    labels: Tensor  # [tokens]
    smoothing: float
    bias: Tensor | None  # [vocabulary]
    dtype: torch.dtype  # of the matmuls
    compiled: bool


class _LossOutputs(NamedTuple):
    """These are the losses, and the gradients of their weighted sum as far as those were asked for."""

    losses: Tensor  # [tokens]
    states_grad: Tensor  # [tokens, hidden], uninitialized if it was not asked for
    embedding_grad: Tensor | None  # [vocabulary, hidden], in fp32 or wider


def summed_loss(
    states: Tensor,  # [tokens, hidden]
    embedding: Tensor,  # [vocabulary, hidden]
    labels: Tensor,  # [tokens]
    smoothing: float = 0.0,
    bias: Tensor | None = None,  # [vocabulary]
    compiled: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy summed over all tokens, and each token's loss without a gradient.

    With p = softmax(states embeddingᵀ + bias) and the label smoothing s, a token's loss is
    -(1 - s) log p[label] - s mean(log p).
    """
    inputs = _LossInputs(labels, smoothing, bias, matmul_dtype(embedding), compiled)
    with _without_autocast(states):
        return _SummedLoss.apply(states, embedding, torch.is_grad_enabled(), main_grad_of(embedding), inputs)


def token_losses(
    states: Tensor, embedding: Tensor | None, labels: Tensor, smoothing: float, bias: Tensor | None
) -> Tensor:
    """Return each token's loss as in `summed_loss`, but with a gradient, so that a caller can weight the tokens.

    Without an embedding matrix, `states` are the logits.
    """
    if embedding is None:
        return functional.cross_entropy(states.float(), labels, reduction="none", label_smoothing=smoothing)
    inputs = _LossInputs(labels, smoothing, bias, matmul_dtype(embedding), compiled=False)
    return _TokenLosses.apply(states, embedding, inputs)


class _SummedLoss(torch.autograd.Function):
    """This computes the gradients in the forward pass, so that the logits are neither saved nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        embedding: Tensor,
        is_grad_enabled: bool,
        main_grad: Tensor | None,
        inputs: _LossInputs,
    ) -> tuple[Tensor, Tensor]:
        needs_embedding_grad = is_grad_enabled and ctx.needs_input_grad[1]
        losses, ctx.states_grad, ctx.embedding_grad = _loss_in_chunks(
            states, embedding, inputs, needs_states_grad=is_grad_enabled, needs_embedding_grad=needs_embedding_grad
        )
        ctx.states_dtype, ctx.embedding_dtype, ctx.main_grad = states.dtype, embedding.dtype, main_grad
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        states_grad, embedding_grad = ctx.states_grad, ctx.embedding_grad
        del ctx.states_grad, ctx.embedding_grad
        if embedding_grad is not None:
            if ctx.main_grad is not None:
                ctx.main_grad.addcmul_(embedding_grad, scale)
                embedding_grad = None
            elif embedding_grad.dtype == ctx.embedding_dtype:
                torch.mul(embedding_grad, scale, out=embedding_grad)
            else:  # One kernel scales and converts.
                converted = torch.empty_like(embedding_grad, dtype=ctx.embedding_dtype)
                embedding_grad = torch.mul(embedding_grad, scale, out=converted)
        return states_grad.to(ctx.states_dtype) * scale, embedding_grad, None, None, None


class _TokenLosses(torch.autograd.Function):
    """This recomputes the logits in the backward pass, since the tokens' weights are not known before."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, embedding: Tensor, inputs: _LossInputs) -> Tensor:
        # A detached tensor keeps the embedding's values when ZeRO-3 empties the parameter after this pass.
        states, embedding = states.detach(), embedding.detach()
        ctx.arguments = states, embedding, inputs
        with _without_autocast(states):
            outputs = _loss_in_chunks(states, embedding, inputs, needs_states_grad=False, needs_embedding_grad=False)
        return outputs.losses

    @staticmethod
    def backward(ctx: Any, token_weights: Tensor) -> tuple[Tensor | None, ...]:
        states, embedding, inputs = ctx.arguments
        del ctx.arguments
        with _without_autocast(states):
            _, states_grad, embedding_grad = _loss_in_chunks(
                states,
                embedding,
                inputs,
                needs_states_grad=True,
                needs_embedding_grad=ctx.needs_input_grad[1],
                token_weights=token_weights,
            )
        states_grad = states_grad.to(states.dtype)
        if embedding_grad is not None:
            embedding_grad = embedding_grad.to(embedding.dtype)
        return states_grad, embedding_grad, None


def _loss_in_chunks(
    states: Tensor,
    embedding: Tensor,
    inputs: _LossInputs,
    *,
    needs_states_grad: bool,
    needs_embedding_grad: bool,
    token_weights: Tensor | None = None,
) -> _LossOutputs:
    """Compute each token's loss, and the gradients of the losses' sum, which `token_weights` may weight."""
    tokens, vocab_size = len(states), len(embedding)
    vocab_padding = -vocab_size % _ALIGNMENT
    sum_dtype = torch.promote_types(inputs.dtype, torch.float32)
    states, embedding = states.to(inputs.dtype), embedding.to(inputs.dtype)
    if inputs.dtype == torch.bfloat16:
        embedding = functional.pad(embedding, (0, 0, 0, vocab_padding))
    matmul_columns = len(embedding)

    has_label = (inputs.labels != IGNORE_INDEX)[:, None]  # [tokens, 1]
    labels = inputs.labels.clamp(min=0)[:, None]  # [tokens, 1]
    grad_weights = has_label
    if token_weights is not None:
        grad_weights = (has_label * token_weights[:, None]).to(inputs.dtype)

    chunk_size = _chunk_size(states, vocab_size, inputs.compiled)
    logit_gradient = _compiled_logit_gradient() if inputs.compiled else _logit_gradient_in_place
    logits_buffer = states.new_empty(chunk_size, vocab_size + vocab_padding)
    logits_buffer[:, matmul_columns:].zero_()  # No matmul writes these columns.
    losses = states.new_empty(tokens, 1, dtype=sum_dtype)
    states_grad = torch.empty_like(states)
    embedding_grad = None

    for start in range(0, tokens, chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_states = states[chunk]
        logits = logits_buffer[: len(chunk_states)]
        torch.mm(chunk_states, embedding.T, out=logits[:, :matmul_columns])
        chunk_losses, logits_grad = logit_gradient(logits, vocab_size, labels[chunk], inputs.bias, inputs.smoothing)
        logits_grad = logits_grad[:, :matmul_columns]
        losses[chunk] = chunk_losses * has_label[chunk]
        # The weights multiply [chunk, hidden] tensors, which are far smaller than the logits' gradient.
        if needs_states_grad:
            states_grad[chunk] = torch.mm(logits_grad, embedding) * grad_weights[chunk]
        if needs_embedding_grad:
            embedding_grad = _accumulate_matmul(
                embedding_grad, logits_grad.T, chunk_states * grad_weights[chunk], sum_dtype, inputs.compiled
            )

    if embedding_grad is not None:
        embedding_grad = embedding_grad[:vocab_size]
    return _LossOutputs(losses[:, 0], states_grad, embedding_grad)


def _chunk_size(states: Tensor, vocab_size: int, compiled: bool) -> int:
    """Return the number of tokens whose logits are held at a time."""
    tokens = len(states)
    chunks = math.ceil(tokens * vocab_size / LOGITS_PER_CHUNK["cuda" if states.is_cuda else "cpu"])
    while compiled and tokens % chunks:  # Chunks of equal size share one compiled graph.
        chunks += 1
    return math.ceil(tokens / chunks)


def _logit_gradient(
    logits: Tensor,  # [chunk, padded vocabulary]
    vocab_size: int,
    labels: Tensor,  # [chunk, 1]
    bias: Tensor | None,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, [chunk, 1], and the gradient of its logits, which is p minus the smoothed label.

    This form is written for the compiler. The padding is masked, not cut off, so that all of it compiles to one
    kernel, which stores no logits in fp32. That kernel reads the logits twice: once for the normalizer, in the form
    that the compiler recognizes as an online softmax, and once for p.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    is_in_vocabulary = columns < vocab_size
    fp32_logits = logits.float()
    if bias is not None:
        fp32_logits = fp32_logits + functional.pad(bias, (0, len(columns) - vocab_size))
    smoothed_label = torch.where(columns == labels, 1 - smoothing, 0) + is_in_vocabulary * (smoothing / vocab_size)
    masked_logits = fp32_logits.masked_fill(~is_in_vocabulary, -torch.inf)
    max_logit = masked_logits.amax(-1, keepdim=True)
    log_normalizer = max_logit + (masked_logits - max_logit).exp().sum(-1, keepdim=True).log()
    losses = log_normalizer - (smoothed_label * fp32_logits).sum(-1, keepdim=True)
    probabilities = (masked_logits - log_normalizer).exp()
    return losses, (probabilities - smoothed_label).to(logits.dtype)


@functools.cache
def _compiled_logit_gradient() -> Callable[[Tensor, int, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]:
    return torch.compile(_logit_gradient, dynamic=False)


def _logit_gradient_in_place(
    logits: Tensor, vocab_size: int, labels: Tensor, bias: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return the same as `_logit_gradient`, with as few passes over memory as eager kernels allow.

    This overwrites `logits`. One buffer in fp32 holds first the logits, then p, and at last the gradient.
    """
    buffer = logits.to(torch.promote_types(logits.dtype, torch.float32))  # fp32 logits are not copied.
    vocabulary, padding = buffer[:, :vocab_size], buffer[:, vocab_size:]
    padding.fill_(-torch.inf)  # The padding's probability is then zero, and so is its gradient.
    if bias is not None:
        vocabulary += bias
    label_logit = buffer.gather(1, labels)
    max_logit = buffer.amax(-1, keepdim=True)
    if smoothing:
        label_logit = label_logit.lerp(vocabulary.mean(-1, keepdim=True), smoothing)

    torch.softmax(buffer, -1, out=buffer)
    # The normalizer is derived from the likeliest token, since the label's probability may be too small for a float.
    losses = max_logit - label_logit - buffer.amax(-1, keepdim=True).log()

    buffer.scatter_add_(1, labels, torch.full_like(losses, smoothing - 1))
    if smoothing:
        vocabulary -= smoothing / vocab_size
    if buffer is not logits:
        logits.copy_(buffer)
    return losses, logits


def _accumulate_matmul(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype, compiled: bool) -> Tensor:
    """Return total + left @ right in `dtype`, where a total of None stands for zeros."""
    if total is not None:
        return add_matmul_(total, left, right, compiled)
    if compiled and left.is_cuda and left.dtype != dtype:
        return torch.mm(left, right, out_dtype=dtype)
    return (left @ right).to(dtype)


def _without_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context that turns autocast off on the tensor's device, since the loss chooses each dtype itself."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)
