"""Clips the gradient, and skips spikes. All of it happens on the device, and alike on all ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_HISTORY, _LEAST_HISTORY, _DEVIATIONS = 128, 64, 6


class Guard:
    """A spike is a loss or a gradient norm more than 6 standard deviations above its mean over the last 128 steps."""

    def __init__(self, clip_norm: float, skips_spikes: bool, device: torch.device, state: Mapping[str, Any]) -> None:
        """`state` is what a checkpoint holds, and empty at the start."""
        self.clip_norm, self.skips_spikes = clip_norm, skips_spikes
        # Rows of loss and norm, oldest first. Skipped steps are among them, so a lasting change ends the skipping.
        self._history = torch.tensor(state.get("history", []), dtype=torch.float32, device=device).view(-1, 2)
        self.skipped = torch.tensor(float(state.get("skipped", 0)), device=device)

    def state(self) -> dict[str, Any]:
        return {"history": self._history.tolist(), "skipped": int(self.skipped)}

    def clipping(self, norm: Tensor) -> Tensor:
        """The factor for the gradients, as in torch's `clip_grad_norm_`."""
        return (self.clip_norm / (norm + 1e-6)).clamp(max=1)

    def taken(self, loss_and_norm: Tensor) -> Tensor:
        """0 for a spike, and otherwise 1."""
        history = self._history
        self._history = torch.cat([history[1 - _HISTORY :], loss_and_norm[None]])
        if len(history) < _LEAST_HISTORY:
            return torch.ones_like(self.skipped)
        deviation, mean = torch.std_mean(history, dim=0)
        is_spike = (loss_and_norm > mean + _DEVIATIONS * deviation).any().float()
        self.skipped = self.skipped + is_spike
        return 1 - is_spike
