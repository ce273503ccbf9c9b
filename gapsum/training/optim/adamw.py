"""AdamW on flat slices."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gapsum.training.distributed.world import World
from gapsum.training.optim.slices import Partition


class AdamW:
    """torch's fused Adam step, with betas 0.9 and 0.999. The decay leaves out biases and norms."""

    def __init__(self, partition: Partition, world: World, weight_decay: float) -> None:
        self._weights = partition.weights.detach()
        self._matrices = [piece.of(self._weights) for piece in partition.slices if len(piece.shape) > 1]
        self._weight_decay = weight_decay
        self._first, self._second = torch.zeros_like(self._weights), torch.zeros_like(self._weights)

    def whole_state(self) -> dict[str, Tensor]:
        return {}

    def sliced_state(self) -> dict[str, Tensor]:
        return {"first_moment": self._first, "second_moment": self._second}

    def update(self, gradients: Tensor, rate: float, step: int) -> None:
        if self._weight_decay and self._matrices:
            torch._foreach_mul_(self._matrices, 1 - rate * self._weight_decay)
        steps_before = torch.full((), step - 1.0, device=self._weights.device)
        adamw(
            [self._weights], [gradients], [self._first], [self._second], [], [steps_before],
            fused=True, amsgrad=False, beta1=0.9, beta2=0.999, lr=rate, weight_decay=0.0, eps=1e-8, maximize=False,
        )  # fmt: skip
