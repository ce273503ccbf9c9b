"""Learning rate schedules. Each is plain data, and maps a step, counted from 1, to a learning rate. Needs no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

ScheduleName = Literal["inverse-sqrt", "constant", "linear", "cosine", "wsd"]

# Each curve maps the progress of a decay, from 0 to 1, to the share of the learning rate that is left.
_DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "cool-down": lambda progress: 1 - math.sqrt(progress),
}


class LearningRateSchedule(Protocol):
    """A learning rate schedule. It has no state, so a checkpoint need not store any."""

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of a step."""


@dataclass(frozen=True)
class ConstantSchedule:
    """Rises linearly to `peak` over the `warmup` steps, and stays there."""

    peak: float
    warmup: int = 0

    def learning_rate(self, step: int) -> float:
        return self.peak * min(1, step / max(self.warmup, 1))


@dataclass(frozen=True)
class InverseSqrtSchedule(ConstantSchedule):
    """Warms up and holds the peak, and after the step `decay_from` falls with the inverse square root of the step.

    A run that ends before `decay_from`, as most fine-tuning does, therefore has a constant learning rate after warm-up.
    """

    decay_from: int = 10_000

    def learning_rate(self, step: int) -> float:
        decay = (self.decay_from / max(step, self.decay_from)) ** 0.5
        return super().learning_rate(step) * decay


@dataclass(frozen=True)
class DecaySchedule:
    """Follows another schedule up to the step `start`, and then falls along a curve.

    The first step of the decay still has the full learning rate, and the step after `end` would have 0.
    """

    before: LearningRateSchedule
    curve: str  # A key of `_DECAY_CURVES`.
    start: int
    end: int

    def learning_rate(self, step: int) -> float:
        if step <= self.start:
            return self.before.learning_rate(step)
        decay_steps = max(self.end - self.start, 1)
        progress = min((step - 1 - self.start) / decay_steps, 1)
        return self.before.learning_rate(self.start + 1) * _DECAY_CURVES[self.curve](progress)


def build_schedule(
    name: ScheduleName, default: InverseSqrtSchedule, steps: int, cool_down_steps: int | None
) -> LearningRateSchedule:
    """Return the schedule that `--schedule` names, with the peak and the warm-up of the task's default schedule."""
    if name == "inverse-sqrt":
        return default
    constant = ConstantSchedule(default.peak, default.warmup)
    if name == "constant":
        return constant
    if name == "wsd":  # Warm-up, stable, decay.
        decay_steps = cool_down_steps or steps // 5
        return DecaySchedule(constant, "cool-down", start=max(steps - decay_steps, default.warmup), end=steps)
    return DecaySchedule(constant, name, start=default.warmup, end=steps)
