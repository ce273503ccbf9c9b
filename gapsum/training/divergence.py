"""Notices a loss that blows up while it is still finite, and knows the last step before that. Needs no torch."""

import math
from dataclasses import dataclass

_WINDOW = 20
# The mean of the first few steps may be low by luck.
_ALLOWANCE = 4.0
# A loss that has settled a little higher counts as calm again after about this many steps.
_MEMORY = 1000
_HIGH_STEPS, _HIGH_STEPS_AT_THE_END = 20, 3
# Single examples differ so much that a few hard ones in a row prove nothing.
_HIGH_EXAMPLES_AT_THE_END = 12


@dataclass
class LossWatch:
    """With `lowest` the lowest running mean, a loss is calm up to 1.1 lowest, and high above 1.5 lowest + 2."""

    # The last step with a calm loss. A step's loss tells of the weights that the step before left.
    calm_step: int = 0
    high_steps: int = 0
    seen: int = 0
    mean: float = 0.0
    lowest: float | None = None
    validation_loss: float | None = None  # The latest.

    def add(self, step: int, loss: float) -> None:
        lowest = math.inf if self.lowest is None else self.lowest
        self.high_steps = self.high_steps + 1 if loss > _bound(lowest) else 0
        if loss <= 1.1 * lowest:
            self.calm_step = step
        self.seen = min(self.seen + 1, _WINDOW)
        self.mean += (loss - self.mean) / self.seen
        level = self.mean + _ALLOWANCE / self.seen
        self.lowest = level if level < lowest else lowest + min(level - lowest, lowest) / _MEMORY

    def has_blown_up(self) -> bool:
        """Tell whether the loss has been high for too long to be a spike that will pass."""
        return self.high_steps >= _HIGH_STEPS

    def ends_in_a_spike(self, batch_size: int, validation_loss: float | None) -> bool:
        """Tell whether the last weights are wrecked. A validation loss decides, since it has no luck of the batch."""
        if self.high_steps < _HIGH_STEPS_AT_THE_END:
            return False
        has_many_examples = self.high_steps * batch_size >= _HIGH_EXAMPLES_AT_THE_END
        if validation_loss is None:
            return has_many_examples
        bound = _bound(max(self.lowest or 0.0, self.validation_loss or 0.0))
        if self.validation_loss is None and not has_many_examples:
            bound = _bound(bound)  # A first validation loss may be far above the training loss in any run.
        return validation_loss > bound

    def sound_step(self, saved_steps: list[int]) -> int | None:
        """The newest checkpoint from before the rise. That of the calm step itself may hold the update that did it."""
        earlier = [step for step in saved_steps if step < self.calm_step]
        return max(earlier, default=self.calm_step if self.calm_step in saved_steps else None)


def _bound(usual: float) -> float:
    """Return the loss above which one counts as high."""
    return 1.5 * usual + 2
