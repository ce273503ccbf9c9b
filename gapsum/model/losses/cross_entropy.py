"""Cross-entropy over a large vocabulary, a few rows of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import IGNORED
from gapsum.model.memory import LOGITS_AT_ONCE
from gapsum.model.ops.autocast import compute_type
from gapsum.model.ops.main_grad import add_matmul_, main_grad_of

# Tensor cores need aligned rows, and 96,103 is odd. A CPU writes aligned rows of logits a third faster.
_ALIGNMENT = 128

LogitGradient = Callable[[Tensor, int, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]


def summed_loss(
    states: Tensor,
    table: Tensor,
    labels: Tensor,
    smoothing: float = 0.0,
    bias: Tensor | None = None,
    compiled: bool = False,
) -> tuple[Tensor, Tensor]:
    """Σ -(1 - s) log p[label] - s mean(log p), where p = softmax(states tableᵀ + bias) and s is the smoothing.

    Each token's part of the sum comes with it, without a gradient.
    """
    options = labels, smoothing, bias, compute_type(table), compiled
    with _without_autocast(states):
        return _ChunkedLoss.apply(states, table, torch.is_grad_enabled(), main_grad_of(table), *options)


def token_losses(states: Tensor, table: Tensor | None, labels: Tensor, smoothing: float, bias: Tensor | None) -> Tensor:
    """The parts of `summed_loss`, each with a gradient of its own. Without a table, the states are logits."""
    if table is None:
        return functional.cross_entropy(states.float(), labels, reduction="none", label_smoothing=smoothing)
    return _TokenLosses.apply(states, table, labels, smoothing, bias, compute_type(table))


def _logit_gradient(
    logits: Tensor, rows: int, labels: Tensor, bias: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and d loss / d logits = p - (1 - s) onehot(label) - s / rows. Other columns are padding.

    The padding is masked, not cut off, so that this compiles to one kernel, which holds no logits in fp32. It reads
    them twice: once for the normalizer, in the form that the compiler knows as an online softmax, and once for p.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    is_piece, exact = columns < rows, logits.float()
    if bias is not None:
        exact = exact + functional.pad(bias, (0, len(columns) - rows))
    wanted = torch.where(columns == labels, 1 - smoothing, 0) + is_piece * (smoothing / rows)
    masked = exact.masked_fill(~is_piece, -torch.inf)
    top = masked.amax(-1, keepdim=True)
    normalizer = top + (masked - top).exp().sum(-1, keepdim=True).log()
    losses = normalizer - (wanted * exact).sum(-1, keepdim=True)
    return losses, ((masked - normalizer).exp() - wanted).to(logits.dtype)


@functools.cache
def _compiled_logit_gradient() -> LogitGradient:
    return torch.compile(_logit_gradient, dynamic=False)


def _logit_gradient_in_place(
    logits: Tensor, rows: int, labels: Tensor, bias: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The same in as few passes as separate kernels allow. Overwrites `logits`."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    pieces, padding = exact[:, :rows], exact[:, rows:]
    padding.fill_(-torch.inf)  # Its probability is then zero, and so is its gradient.
    if bias is not None:
        pieces += bias
    wanted, top = exact.gather(1, labels), exact.amax(-1, keepdim=True)
    if smoothing:
        wanted = wanted.lerp(pieces.mean(-1, keepdim=True), smoothing)
    p = torch.softmax(exact, -1, out=exact)
    # The normalizer comes from the likeliest piece, since the label's probability may be too small for a float.
    losses = top - wanted - p.amax(-1, keepdim=True).log()
    p.scatter_add_(1, labels, torch.full_like(losses, smoothing - 1))
    if smoothing:
        pieces -= smoothing / rows
    return losses, logits if p is logits else logits.copy_(p)


def _in_chunks(
    states: Tensor,  # [tokens, hidden]
    table: Tensor,  # [rows, hidden]
    labels: Tensor,
    smoothing: float,
    bias: Tensor | None,
    dtype: torch.dtype,
    compiled: bool,
    wanted: tuple[bool, bool],
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's loss, and as far as they are `wanted`, the states' and the table's gradients of the weighted sum."""
    rows = len(table)
    states, table = states.to(dtype), table.to(dtype)
    if dtype == torch.bfloat16:
        table = functional.pad(table, (0, 0, 0, -rows % _ALIGNMENT))
    exact = torch.promote_types(dtype, torch.float32)
    chunks = -(-len(states) * rows // LOGITS_AT_ONCE["cuda" if states.is_cuda else "cpu"])
    while compiled and len(states) % chunks:  # One shape, so one graph.
        chunks += 1
    chunk_rows = -(-len(states) // chunks)
    gradient_of = _compiled_logit_gradient() if compiled else _logit_gradient_in_place
    counted, labels = (labels != IGNORED)[:, None], labels.clamp(min=0)[:, None]
    shares = counted if weights is None else (counted * weights[:, None]).to(dtype)
    buffer = states.new_empty(chunk_rows, rows + -rows % _ALIGNMENT)
    buffer[:, len(table) :].zero_()  # No matmul writes these columns.
    each = states.new_empty(len(states), 1, dtype=exact)
    state_gradient, table_gradient = torch.empty_like(states), None
    for start in range(0, len(states), chunk_rows):
        part = slice(start, start + chunk_rows)
        chunk = states[part]
        logits = buffer[: len(chunk)]
        torch.mm(chunk, table.T, out=logits[:, : len(table)])
        losses, logit_gradient = gradient_of(logits, rows, labels[part], bias, smoothing)
        logit_gradient = logit_gradient[:, : len(table)]
        each[part] = losses * counted[part]
        if wanted[0]:
            state_gradient[part] = torch.mm(logit_gradient, table) * shares[part]
        if wanted[1]:
            table_gradient = _add_product(table_gradient, logit_gradient.T, chunk * shares[part], exact, compiled)
    return each[:, 0], state_gradient, None if table_gradient is None else table_gradient[:rows]


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so that they are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, table: Tensor, with_gradients: bool, main_grad: Tensor | None, *rest: Any
    ) -> tuple[Tensor, Tensor]:
        wanted = with_gradients, with_gradients and ctx.needs_input_grad[1]
        each, *ctx.gradients = _in_chunks(states, table, *rest, wanted=wanted)  # type: ignore[misc]
        ctx.types, ctx.main_grad = (states.dtype, table.dtype), main_grad
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (state_gradient, table_gradient), (state_type, table_type) = ctx.gradients, ctx.types
        del ctx.gradients
        if table_gradient is not None and ctx.main_grad is not None:
            ctx.main_grad.addcmul_(table_gradient, scale)
            table_gradient = None
        elif table_gradient is not None:
            same_type = table_gradient.dtype == table_type
            scaled = table_gradient if same_type else torch.empty_like(table_gradient, dtype=table_type)
            table_gradient = torch.mul(table_gradient, scale, out=scaled)
        return state_gradient.to(state_type) * scale, table_gradient, *[None] * 7


class _TokenLosses(torch.autograd.Function):
    """The tokens' weights are known only in the backward pass, which therefore computes the logits again."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, table: Tensor, *rest: Any) -> Tensor:
        # ZeRO-3 empties the parameter itself after this pass.
        ctx.given = states.detach(), table.detach(), *rest, False
        with _without_autocast(states):
            return _in_chunks(*ctx.given, wanted=(False, False))[0]  # type: ignore[misc]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        states, table, *rest = vars(ctx).pop("given")
        with _without_autocast(states):
            wanted = True, ctx.needs_input_grad[1]
            _, of_states, of_table = _in_chunks(states, table, *rest, wanted=wanted, weights=weights)  # type: ignore[misc]
        return of_states.to(states.dtype), None if of_table is None else of_table.to(table.dtype), *[None] * 4


def _without_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, exact: torch.dtype, compiled: bool) -> Tensor:
    """Return total + left @ right in the exact type, where None stands for zeros."""
    if total is not None:
        return add_matmul_(total, left, right, compiled)
    if compiled and left.is_cuda and left.dtype != exact:
        return torch.mm(left, right, out_dtype=exact)
    return (left @ right).to(exact)
