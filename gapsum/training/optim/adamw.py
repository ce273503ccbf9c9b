"""AdamW on flat slices."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gapsum.training.distributed.world import World
from gapsum.training.optim.slices import Partition
from gapsum.training.optim.step import Step, on_device


class AdamW:
    """torch's fused Adam step, with betas 0.9 and `second_decay`. The decay leaves out biases and norms."""

    def __init__(self, partition: Partition, world: World, weight_decay: float, second_decay: float = 0.999) -> None:
        self._weights = partition.weights.detach()
        self._matrices = [piece.of(self._weights) for piece in partition.slices if len(piece.shape) > 1]
        self._weight_decay, self._second_decay = weight_decay, second_decay
        self._first, self._second = torch.zeros_like(self._weights), torch.zeros_like(self._weights)

    def whole_state(self) -> dict[str, Tensor]:
        return {}

    def sliced_state(self) -> dict[str, Tensor]:
        return {"first_moment": self._first, "second_moment": self._second}

    def update(self, gradients: Tensor, step: Step) -> None:
        if self._weight_decay and self._matrices:
            torch._foreach_mul_(self._matrices, 1 - step.rate * self._weight_decay)
        adamw(
            [self._weights], [gradients], [self._first], [self._second], [], [on_device(step.number - 1, gradients)],
            fused=True, found_inf=1 - step.taken if isinstance(step.taken, Tensor) else None, amsgrad=False,
            beta1=0.9, beta2=self._second_decay, lr=step.rate, weight_decay=0.0, eps=1e-8, maximize=False,
        )  # fmt: skip
