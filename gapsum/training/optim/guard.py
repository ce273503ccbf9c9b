"""Clips the gradient, and skips steps with a spike. Both happen on the device, and alike on all ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gapsum.training.optim.optimizer import OptimizerStep

# A spike is a loss or a gradient norm that lies so many standard deviations above its mean over the history.
_SPIKE_DEVIATIONS = 6
_HISTORY_STEPS = 128
# No step is skipped before the history has this length.
_MIN_HISTORY_STEPS = 64


class GradientGuard:
    """Carries out `--clip-norm` and `--skip-spikes` before the optimizers run."""

    def __init__(self, clip_norm: float, skips_spikes: bool, device: torch.device) -> None:
        self._clip_norm = clip_norm
        self._skips_spikes = skips_spikes
        self._device = device
        # Each row has a step's loss and gradient norm, and the oldest is first. Skipped steps are among them, so that
        # a lasting change ends the skipping.
        self._history = torch.empty(0, 2, dtype=torch.float32, device=device)
        self.skipped_steps = torch.tensor(0.0, device=device)

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint stores of the guard. This waits for the device."""
        return {"history": self._history.tolist(), "skipped": int(self.skipped_steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` has returned."""
        self._history = torch.tensor(state["history"], dtype=torch.float32, device=self._device).view(-1, 2)
        self.skipped_steps = torch.tensor(float(state["skipped"]), device=self._device)

    def apply(self, gradients: Sequence[Tensor], loss: Tensor, norm: Tensor, step: int) -> OptimizerStep:
        """Clip the gradients in place, and return the step for the optimizers, with a learning rate of 1 or 0.

        The loss and the gradient norm must be those of the whole global batch.
        """
        optimizer_device = gradients[0].device  # With offload, this is the CPU.
        if self._clip_norm:
            scale = (self._clip_norm / (norm + 1e-6)).clamp(max=1)  # As in torch's `clip_grad_norm_`.
            torch._foreach_mul_(list(gradients), scale.to(optimizer_device))
        if not self._skips_spikes:
            return OptimizerStep(learning_rate=1.0, number=step)
        number = (step - self.skipped_steps).to(optimizer_device)
        applied = self._judge_step(torch.stack([loss, norm])).to(optimizer_device)
        return OptimizerStep(learning_rate=applied, number=number, applied=applied)

    def _judge_step(self, loss_and_norm: Tensor) -> Tensor:
        """Add a step to the history. Return 0 if it is a spike, which is counted as skipped, and otherwise 1."""
        earlier_steps = self._history
        self._history = torch.cat([earlier_steps[-(_HISTORY_STEPS - 1) :], loss_and_norm[None]])
        if len(earlier_steps) < _MIN_HISTORY_STEPS:
            return torch.ones_like(self.skipped_steps)
        deviation, mean = torch.std_mean(earlier_steps, dim=0)
        is_spike = (loss_and_norm > mean + _SPIKE_DEVIATIONS * deviation).any().float()
        self.skipped_steps = self.skipped_steps + is_spike
        return 1 - is_spike
