"""Schedules: from a step, counted from 1, to its learning rate. Each is plain data. Needs no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

ScheduleName = Literal["inverse-sqrt", "constant", "linear", "cosine", "wsd"]

# What is left of the rate when the share x of a decay is done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "cool-down": lambda x: 1 - math.sqrt(x),
}


class Schedule(Protocol):
    def rate(self, step: int) -> float: ...


@dataclass(frozen=True)
class Constant:
    """rate = peak * min(1, step / warmup)"""

    peak: float
    warmup: int = 0

    def rate(self, step: int) -> float:
        return self.peak * min(1, step / max(self.warmup, 1))


@dataclass(frozen=True)
class InverseSqrt(Constant):
    """rate = peak * min(1, step / warmup) * √(decay_from / max(step, decay_from))"""

    decay_from: int = 10_000

    def rate(self, step: int) -> float:
        return super().rate(step) * (self.decay_from / max(step, self.decay_from)) ** 0.5


@dataclass(frozen=True)
class Decaying:
    """Another schedule up to the step `start`. Its next rate then falls, and would be 0 after the step `end`."""

    before: Schedule
    decay: str
    start: int
    end: int

    def rate(self, step: int) -> float:
        if step <= self.start:
            return self.before.rate(step)
        done = min((step - 1 - self.start) / max(self.end - self.start, 1), 1)
        return self.before.rate(self.start + 1) * _DECAYS[self.decay](done)


def named_schedule(name: ScheduleName, usual: InverseSqrt, steps: int, cool_down_steps: int | None) -> Schedule:
    """With the peak and the warm-up of the task's usual schedule."""
    stable = Constant(usual.peak, usual.warmup)
    if name in ("inverse-sqrt", "constant"):
        return stable if name == "constant" else usual
    if name == "wsd":
        return Decaying(stable, "cool-down", max(steps - (cool_down_steps or steps // 5), usual.warmup), steps)
    return Decaying(stable, name, usual.warmup, steps)
