"""What an optimizer is told about a step."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """Whether a step is skipped is decided on the device, so that the host need not wait. Then these are tensors."""

    # 0 if the step is skipped.
    rate: float | Tensor
    # Of the steps that were taken before, plus 1.
    number: int | Tensor
    # 1, or 0 if the step must leave all state alone.
    taken: float | Tensor = 1.0


def add_scaled_(total: Tensor, part: Tensor, scale: float | Tensor) -> Tensor:
    return total.addcmul_(part, scale) if isinstance(scale, Tensor) else total.add_(part, alpha=scale)


def on_device(value: float | Tensor, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full((), float(value), device=like.device)
