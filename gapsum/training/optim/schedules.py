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


class Schedule(Protocol):
    """A learning rate schedule. It has no state, so a checkpoint need not store any."""

    def rate(self, step: int) -> float:
        """Return the learning rate of a step."""


@dataclass(frozen=True)
class Constant:
    """Rises linearly to `peak` over the `warmup` steps, and stays there."""

    peak: float
    warmup: int = 0

    def rate(self, step: int) -> float:
        return self.peak * min(1, step / max(self.warmup, 1))


@dataclass(frozen=True)
class InverseSqrt(Constant):
    """Warms up and holds the peak, and after the step `decay_from` falls with the inverse square root of the step."""

    decay_from: int = 10_000

    def rate(self, step: int) -> float:
        decay = (self.decay_from / max(step, self.decay_from)) ** 0.5
        return super().rate(step) * decay


@dataclass(frozen=True)
class Decaying:
    """Follows another schedule up to the step `start`, and then falls along a curve.

    The first step of the decay still has the full learning rate, and the step after `end` would have 0.
    """

    before: Schedule
    curve: str  # A key of `_DECAY_CURVES`.
    start: int
    end: int

    def rate(self, step: int) -> float:
        if step <= self.start:
            return self.before.rate(step)
        decay_steps = max(self.end - self.start, 1)
        progress = min((step - 1 - self.start) / decay_steps, 1)
        return self.before.rate(self.start + 1) * _DECAY_CURVES[self.curve](progress)


def named_schedule(name: ScheduleName, default: InverseSqrt, steps: int, cool_down_steps: int | None) -> Schedule:
    """Return the schedule that `--schedule` names, with the peak and the warm-up of the task's default schedule."""
    if name == "inverse-sqrt":
        return default
    constant = Constant(default.peak, default.warmup)
    if name == "constant":
        return constant
    if name == "wsd":  # Warm-up, stable, decay.
        decay_steps = cool_down_steps or steps // 5
        return Decaying(constant, "cool-down", start=max(steps - decay_steps, default.warmup), end=steps)
    return Decaying(constant, name, start=default.warmup, end=steps)
