"""Notices a loss that blows up while it is still finite, and finds the checkpoint to go back to. Needs no torch."""

import math
from dataclasses import dataclass

# The running mean covers about this many steps.
_MEAN_STEPS = 20
# The mean of the first few steps may be low by luck, so this is added to it, divided by the number of steps.
_LUCK_ALLOWANCE = 4.0
# A loss that has settled a little higher counts as calm again after about this many steps.
_RECOVERY_STEPS = 1000
# So many high losses in a row are a blow-up. At the end of a run fewer suffice, since no steps are left to recover.
_HIGH_STEPS = 20
_HIGH_STEPS_AT_THE_END = 3
# Single examples differ so much that a few hard ones in a row prove nothing.
_HIGH_EXAMPLES_AT_THE_END = 12


@dataclass
class LossMonitor:
    """Follows the training loss. It is calm up to 1.1 times `lowest_loss`, and high above 1.5 times that, plus 2."""

    # The last step with a calm loss. A step's loss is computed with the weights that the step before left.
    calm_step: int = 0
    # How many of the latest steps in a row had a high loss.
    high_steps: int = 0
    # The running mean of the loss, and how many steps it covers.
    averaged_steps: int = 0
    mean_loss: float = 0.0
    # The lowest running mean so far. It slowly follows a mean that stays higher.
    lowest_loss: float | None = None
    # The loss of the latest validation.
    validation_loss: float | None = None

    def add(self, step: int, loss: float) -> None:
        """Record the loss of a step."""
        lowest = math.inf if self.lowest_loss is None else self.lowest_loss
        self.high_steps = self.high_steps + 1 if loss > _high_threshold(lowest) else 0
        if loss <= 1.1 * lowest:
            self.calm_step = step

        self.averaged_steps = min(self.averaged_steps + 1, _MEAN_STEPS)
        self.mean_loss += (loss - self.mean_loss) / self.averaged_steps
        level = self.mean_loss + _LUCK_ALLOWANCE / self.averaged_steps
        if level < lowest:
            self.lowest_loss = level
        else:
            rise = min(level - lowest, lowest)  # It is capped, or a huge loss would make a large one look calm.
            self.lowest_loss = lowest + rise / _RECOVERY_STEPS

    def has_blown_up(self) -> bool:
        """Return whether the loss has been high for too long to be a spike that will pass."""
        return self.high_steps >= _HIGH_STEPS

    def ends_in_a_spike(self, batch_size: int, validation_loss: float | None) -> bool:
        """Return whether the final weights are ruined, given their validation loss if there is one.

        The validation loss decides where it can, because it does not depend on the luck of the last batches.
        """
        if self.high_steps < _HIGH_STEPS_AT_THE_END:
            return False
        has_many_examples = self.high_steps * batch_size >= _HIGH_EXAMPLES_AT_THE_END
        if validation_loss is None:
            return has_many_examples
        earlier_losses = [loss for loss in (self.lowest_loss, self.validation_loss) if loss is not None]
        threshold = _high_threshold(max(earlier_losses, default=0.0))
        if self.validation_loss is None and not has_many_examples:
            # In any run, the first validation loss may be far above the training loss.
            threshold = _high_threshold(threshold)
        return validation_loss > threshold

    def rollback_step(self, saved_steps: list[int]) -> int | None:
        """Return the newest of the saved steps from before the loss rose, or None if there is none.

        The last calm step itself is only the last resort, because its update may be the one that did the damage.
        """
        earlier_steps = [step for step in saved_steps if step < self.calm_step]
        if earlier_steps:
            return max(earlier_steps)
        return self.calm_step if self.calm_step in saved_steps else None


def _high_threshold(usual_loss: float) -> float:
    """Return the value above which a loss counts as high."""
    return 1.5 * usual_loss + 2
