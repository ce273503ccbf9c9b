"""The interface that Adafactor, AdamW and Muon implement.

Under ZeRO an optimizer does not see whole tensors. It gets a `Partition`: one flat fp32 buffer with this rank's slices
of a group's weights. The gradients come in a buffer of the same layout.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class OptimizerStep:
    """What an optimizer must know about a step.

    With `--skip-spikes` the fields are tensors, because the device decides on skipping while the host runs ahead.
    """

    # The learning rate, or 0 if the step is skipped.
    learning_rate: float | Tensor
    # The count of earlier steps that were not skipped, plus 1.
    number: int | Tensor
    # This is 1, or 0 if the step is skipped and must leave all state as it is.
    applied: float | Tensor = 1.0


class Optimizer(Protocol):
    """Updates this rank's partition of one parameter group. Checkpoints store its state by tensor name."""

    def update(self, gradients: Tensor, step: OptimizerStep) -> None:
        """Update the partition's weights in place. This may overwrite `gradients`, and must not wait for the device."""

    def replicated_state(self) -> dict[str, Tensor]:
        """Return the state of which every rank has a whole copy, by KIND/NAME."""

    def sharded_state(self) -> dict[str, Tensor]:
        """Return the buffers of state that are laid out like the partition's weights, by kind."""


def add_scaled_(total: Tensor, addend: Tensor, scale: float | Tensor) -> Tensor:
    """Add `scale * addend` to `total` in one kernel, whether the scale is a number or is on the device."""
    if isinstance(scale, Tensor):
        return total.addcmul_(addend, scale)
    return total.add_(addend, alpha=scale)
