"""Checks of the fast paths against plainer ones, since a wrong kernel would spoil a run silently.

Each raises if its path fails or differs. Dropout's masks differ between attention kernels, so those are compared
without it; compiled code is then compared, dropout and all, with uncompiled code on the kernel that was chosen.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gapsum.model.attention import attend
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.packing import Kernel, Packed, PackedBatch

# bf16 keeps about three digits, and a ReLU near zero may flip; a wrong kernel misses by the size of the result.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.005, 0.1
_TIMED_CALLS = 10
_HEAD_START_CYCLES = 200_000_000


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Each is a loss followed by gradients."""
    norms = [torch.stack([(a.float() - b).norm(), b.float().norm()]) for a, b in zip(found, expected, strict=True)]
    for index, (error, size) in enumerate(torch.stack(norms).tolist()):
        if not error <= size * (_GRADIENT_TOLERANCE if index else _LOSS_TOLERANCE):
            what = "a gradient" if index else "the loss"
            raise ArithmeticError(f"{what} differs from the plain one by {error / max(size, 1e-30):.1%}")


class Twin:
    """One block of each kind, with the model's types and sizes: it runs the same kernels and compiled graphs."""

    def __init__(self, model: PackedNetwork, batch: PackedBatch, computing: torch.autocast) -> None:
        self._device = torch.device(computing.device)
        batch = dataclasses.replace(batch, objective=None)  # A small difference could flip a ranking's hinge.
        self._batch, self._computing, self._dropout = batch.to(self._device), computing, model.dropout
        shape = dataclasses.replace(
            model.shape.with_positions(batch.source.longest), encoder_layers=1, decoder_layers=1
        )
        torch.manual_seed(0)
        with self._device:
            self._model = model.twin(shape)
        if model.encoder_only:
            self._model.train_encoder_only()
        for parameter in self._model.parameters():
            if parameter.dim() == 1:  # Biases of zero would hide a fault in their use.
                parameter.data += 0.02 * torch.randn_like(parameter)
            parameter.data = parameter.data.to(model.embedding.dtype)

    def check_attention(self, kernel: Kernel) -> None:
        require_close(self._results(kernel), self._results("plain"))
        if self._dropout:
            # The output is linear in V. So if both passes use one mask, the gradient of |O|² / 2 has dV · V = |O|².
            output, value, gradient = self._attended(kernel, self._batch.target, self._batch.source, False)
            require_close([(gradient.float() * value).sum()], [output.float().square().sum()])

    def check_compiled(self, kernel: Kernel) -> None:
        require_close(self._results(kernel, self._dropout, compiled=True), self._results(kernel, self._dropout))

    def attention_seconds(self, kernel: Kernel) -> float:
        """The GPU's time for the three kinds of attention, forward and backward."""
        source, target = self._batch.source, self._batch.target
        kinds = (source, source, False), (target, target, True), (target, source, False)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for call in range(1 + _TIMED_CALLS):
            if call == 1:  # The first has planned. The GPU now waits, so that it never lacks work from the host.
                torch.cuda._sleep(_HEAD_START_CYCLES)
                start.record()
            for kind in kinds:
                self._attended(kernel, *kind)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def _results(self, kernel: Kernel, dropout: float = 0.0, compiled: bool = False) -> list[Tensor]:
        model, batch = self._model, self._batch
        model.kernel, model.dropout, model.compiled = kernel, dropout, compiled
        torch.manual_seed(0)
        with self._computing:
            loss = model(batch)
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    def _attended(self, kernel: Kernel, queries: Packed, keys: Packed, causal: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The output for random inputs, the values, and their gradient."""
        shape = self._model.shape
        heads = shape.decoder_heads, shape.hidden // shape.decoder_heads
        query, key, value = (
            torch.randn(len(side.tokens), *heads, dtype=torch.bfloat16, device=self._device, requires_grad=True)
            for side in (queries, keys, keys)
        )
        output = attend(query, key, value, dataclasses.replace(queries, kernel=kernel), keys, causal, self._dropout)
        gradients = torch.autograd.grad(output, (query, key, value), output.detach())
        return output.detach(), value.detach(), gradients[2]
