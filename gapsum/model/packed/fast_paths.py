"""Checks of the fast paths against plainer ones, since a wrong kernel would spoil a run silently.

Each raises if its path fails or differs. Both sides draw the same dropout masks.
"""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.ops.main_grad import main_grad_of, set_main_grad
from gapsum.model.packed.network import PackedNetwork

# bf16 keeps about three digits, and a ReLU near zero may flip; a wrong kernel misses by the size of the result.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.005, 0.1


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Each is a loss followed by gradients."""
    norms = [torch.stack([(a.float() - b).norm(), b.float().norm()]) for a, b in zip(found, expected, strict=True)]
    for index, (error, size) in enumerate(torch.stack(norms).tolist()):
        if not error <= size * (_GRADIENT_TOLERANCE if index else _LOSS_TOLERANCE):
            what = "a gradient" if index else "the loss"
            raise ArithmeticError(f"{what} differs from the plain one by {error / max(size, 1e-30):.1%}")


class Twin:
    """A shallow model with the same types and sizes, which runs the same kernels and compiled graphs.

    It has two blocks of each kind, since a stack's first block gets no branch to add, and so has another graph.
    """

    def __init__(self, model: PackedNetwork, batch: PackedBatch, computing: torch.autocast) -> None:
        self._device = torch.device(computing.device)
        batch = dataclasses.replace(batch, objective=None)  # A small difference could flip a ranking's hinge.
        self._batch, self._computing, self._dropout = batch.to(self._device), computing, model.dropout
        shape = model.shape.with_positions(batch.source.longest)
        encoder_layers, decoder_layers = min(max(shape.encoder_layers, 1), 2), min(shape.decoder_layers, 2)
        shape = dataclasses.replace(shape, encoder_layers=encoder_layers, decoder_layers=decoder_layers)
        torch.manual_seed(0)
        with self._device:
            self._model = model.twin(shape)
        if model.encoder_only:
            self._model.train_encoder_only()
        for parameter in self._model.parameters():
            if parameter.dim() == 1:  # Biases of zero would hide a fault in their use.
                parameter.data += 0.02 * torch.randn_like(parameter)
            parameter.data = parameter.data.to(model.embedding.dtype)
        self._has_main_grads = main_grad_of(model.embedding) is not None

    def check_attention(self) -> None:
        require_close(self._results(fused_attention=True), self._plain_results)

    @functools.cached_property
    def _plain_results(self) -> list[Tensor]:
        """They are kept from the first check, since FlashAttention-3 would replace the plain path's kernel too."""
        return self._results(fused_attention=False)

    def check_compiled(self, fused_attention: bool) -> None:
        """Compare compiled code, which adds to main gradients where the model does, with plain autograd."""
        expected = self._results(fused_attention)
        require_close(self._results(fused_attention, compiled=True, earlier=expected[1:]), expected)

    def _results(self, fused_attention: bool, compiled: bool = False, earlier: Sequence[Tensor] = ()) -> list[Tensor]:
        """Return the loss, followed by the gradients. The sums begin as `earlier`, to show if one is overwritten."""
        model, parameters = self._model, list(self._model.parameters())
        model.fused_attention, model.dropout, model.compiled = fused_attention, self._dropout, compiled
        earlier = earlier or [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        totals = [start.clone() for start in earlier]
        for parameter, total in zip(parameters, totals, strict=True):
            set_main_grad(parameter, total if compiled and self._has_main_grads else None)
        torch.manual_seed(0)
        with self._computing:
            loss = model(self._batch)
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for total, start, gradient in zip(totals, earlier, gradients, strict=True):
            total -= start
            if gradient is not None:
                total += gradient
        return [loss.detach(), *totals]
