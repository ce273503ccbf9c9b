"""AdamW on a rank's flat slices. The rule is element-wise, so it needs no other rank."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gapsum.training.distributed.world import World
from gapsum.training.optim.optimizer import OptimizerStep
from gapsum.training.optim.slices import Partition


class AdamW:
    """Runs torch's fused Adam on the whole buffer. Weight decay applies to matrices, and not to biases or norms."""

    def __init__(self, partition: Partition, world: World, weight_decay: float, beta2: float = 0.999) -> None:
        self._weights = partition.weights.detach()
        self._matrices = [piece.of(self._weights) for piece in partition.slices if len(piece.shape) > 1]
        self._weight_decay = weight_decay
        self._beta2 = beta2
        self._first_moment = torch.zeros_like(self._weights)
        self._second_moment = torch.zeros_like(self._weights)

    def replicated_state(self) -> dict[str, Tensor]:
        return {}

    def sharded_state(self) -> dict[str, Tensor]:
        return {"first_moment": self._first_moment, "second_moment": self._second_moment}

    def update(self, gradients: Tensor, step: OptimizerStep) -> None:
        """Decay the matrices, and take one Adam step at `step.learning_rate`."""
        # The decay is applied here, because torch's would cover the whole buffer.
        if self._weight_decay and self._matrices:
            torch._foreach_mul_(self._matrices, 1 - step.learning_rate * self._weight_decay)

        # torch wants the count of earlier steps on the device, and adds 1 to it.
        earlier_steps = step.number - 1
        if not isinstance(earlier_steps, Tensor):
            earlier_steps = torch.full((), float(earlier_steps), device=gradients.device)
        # The kernel changes nothing where `found_inf`, which is meant for fp16's overflows, is 1.
        is_skipped = 1 - step.applied if isinstance(step.applied, Tensor) else None
        adamw(
            params=[self._weights],
            grads=[gradients],
            exp_avgs=[self._first_moment],
            exp_avg_sqs=[self._second_moment],
            max_exp_avg_sqs=[],
            state_steps=[earlier_steps],
            fused=True,
            found_inf=is_skipped,
            amsgrad=False,
            beta1=0.9,
            beta2=self._beta2,
            lr=step.learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
