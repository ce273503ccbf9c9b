"""Before training, each fast path is compared with the plain one, since a wrong kernel would spoil a run silently.

The fast paths checked here are FlashAttention and the compiled blocks. A check raises if its path fails or differs.
Both sides of a comparison draw the same dropout masks.
"""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.ops.main_grad import main_grad_of, set_main_grad
from gapsum.model.packed.network import PackedNetwork

# These limit the relative error. bf16 keeps about three digits, and a ReLU near zero may flip, but a wrong kernel
# misses by the size of the result.
_LOSS_TOLERANCE = 0.005
_GRADIENT_TOLERANCE = 0.1


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Raise ArithmeticError if two results differ by more than rounding. Each is a loss followed by gradients."""
    norms = []
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        error = (actual_tensor.float() - expected_tensor).norm()
        norms.append(torch.stack([error, expected_tensor.float().norm()]))
    for index, (error, expected_norm) in enumerate(torch.stack(norms).tolist()):
        is_loss = index == 0
        tolerance = _LOSS_TOLERANCE if is_loss else _GRADIENT_TOLERANCE
        if not error <= tolerance * expected_norm:  # A NaN fails this test too.
            subject = "the loss" if is_loss else "a gradient"
            raise ArithmeticError(f"{subject} differs from the plain one by {error / max(expected_norm, 1e-30):.1%}")


class ReferenceModel:
    """This checks the fast paths on a shallow model with random weights, and with the real model's dtype and widths.

    That model runs the same kernels and compiled graphs as the real one. It has two blocks in each stack, since a
    stack's first block has no pending branch to add, and so has a graph of its own.
    """

    def __init__(self, model: PackedNetwork, batch: PackedBatch, autocast: torch.autocast) -> None:
        device = torch.device(autocast.device)
        # A tiny difference could flip a hinge of the ranking loss, so the cross-entropy is used in any case.
        self._batch = dataclasses.replace(batch, custom_loss=None).to(device)
        self._autocast = autocast
        self._has_main_grads = main_grad_of(model.embedding) is not None

        architecture = model.architecture.with_positions(batch.source.longest)
        architecture = dataclasses.replace(
            architecture,
            encoder_layers=min(max(architecture.encoder_layers, 1), 2),  # BERTSUM's architecture has none.
            decoder_layers=min(architecture.decoder_layers, 2),
        )
        torch.manual_seed(0)
        with device:
            self._model = model.new_like(architecture)
        self._model.dropout = model.dropout
        if model.encoder_only:
            self._model.train_encoder_only()
        for parameter in self._model.parameters():
            if parameter.dim() == 1:  # Biases of zero would hide a fault in their use.
                parameter.data += 0.02 * torch.randn_like(parameter)
            parameter.data = parameter.data.to(model.embedding.dtype)

    def check_attention(self) -> None:
        """Raise if fused attention gives another loss or other gradients than plain attention."""
        require_close(self._loss_and_gradients(fused_attention=True), self._plain_loss_and_gradients)

    @functools.cached_property
    def _plain_loss_and_gradients(self) -> list[Tensor]:
        """Return plain attention's result from the first check, since FlashAttention-3 would replace its kernel too."""
        return self._loss_and_gradients(fused_attention=False)

    def check_compiled(self, fused_attention: bool) -> None:
        """Raise if compiled code, which adds to `main_grad` where the real model does, differs from plain autograd."""
        expected = self._loss_and_gradients(fused_attention)
        # The sums do not start from zero, so that the check fails if a kernel overwrites one instead of adding to it.
        actual = self._loss_and_gradients(fused_attention, compiled=True, initial_sums=expected[1:])
        require_close(actual, expected)

    def _loss_and_gradients(
        self, fused_attention: bool, compiled: bool = False, initial_sums: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Run the batch, and return the loss followed by each parameter's gradient in fp32."""
        model = self._model
        model.fused_attention, model.compiled = fused_attention, compiled
        parameters = list(model.parameters())
        if not initial_sums:
            initial_sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        sums = [initial_sum.clone() for initial_sum in initial_sums]
        uses_main_grads = compiled and self._has_main_grads
        for parameter, gradient_sum in zip(parameters, sums, strict=True):
            set_main_grad(parameter, gradient_sum if uses_main_grads else None)

        torch.manual_seed(0)
        with self._autocast:
            loss = model(self._batch)
        autograd_gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for gradient_sum, initial_sum, gradient in zip(sums, initial_sums, autograd_gradients, strict=True):
            gradient_sum -= initial_sum
            if gradient is not None:
                gradient_sum += gradient
        return [loss.detach(), *sums]
