"""Learning rate schedules. Each is plain data, and maps a step, counted from 1, to a learning rate. Needs no torch."""

import math
from collections.abc import Callable, Sequence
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


@dataclass(frozen=True)
class RampSchedule:
    """Moves from the rate `first` to another schedule, in the `steps` that follow the step `start`."""

    target: LearningRateSchedule
    first: float
    start: int
    steps: int

    def learning_rate(self, step: int) -> float:
        progress = min(max((step - self.start) / self.steps, 0), 1)
        return (1 - progress) * self.first + progress * self.target.learning_rate(step)


def build_schedule(
    name: ScheduleName, default: InverseSqrtSchedule, steps: int, cool_down_steps: int | None, decay_from: int = 0
) -> LearningRateSchedule:
    """Return the schedule that `--schedule` names, with the peak and the warm-up of the task's default schedule.

    A decay to zero starts no earlier than the step `decay_from`.
    """
    if name == "inverse-sqrt":
        return default
    constant = ConstantSchedule(default.peak, default.warmup)
    if name == "constant":
        return constant
    earliest_start = max(default.warmup, decay_from)
    if name == "wsd":  # Warm-up, stable, decay.
        decay_steps = cool_down_steps or steps // 5
        return DecaySchedule(constant, "cool-down", start=max(steps - decay_steps, earliest_start), end=steps)
    return DecaySchedule(constant, name, start=earliest_start, end=steps)


@dataclass(frozen=True)
class ScheduleSegment:
    """Describes a schedule apart from its peak and first warm-up, in a form that a run can store.

    A run has one segment. A cool-down adds a segment to its origin's, and falls from the rate that those give.
    """

    shape: ScheduleName | Literal["cool-down"]
    # These are the arguments of `build_schedule`.
    end: int
    cool_down_steps: int | None = None
    decay_from: int = 0
    # These are the fields of a `RampSchedule`, with which a branch leaves its origin's rate. 0 steps mean no ramp.
    ramp_start: int = 0
    ramp_steps: int = 0
    ramp_from: float = 0.0


def chain_segments(segments: Sequence[ScheduleSegment], proposed: LearningRateSchedule) -> LearningRateSchedule:
    """Return the schedule that the segments describe, given the one that a task proposes for a parameter group.

    A named shape replaces an inverse square root schedule, keeping its peak and warm-up, and leaves any other as it is.
    """
    schedule = proposed
    for segment in segments:
        if segment.shape == "cool-down":
            schedule = DecaySchedule(schedule, "cool-down", segment.decay_from, segment.end)
        elif isinstance(proposed, InverseSqrtSchedule):
            schedule = build_schedule(segment.shape, proposed, segment.end, segment.cool_down_steps, segment.decay_from)
        if segment.ramp_steps:
            schedule = RampSchedule(schedule, segment.ramp_from, segment.ramp_start, segment.ramp_steps)
    return schedule
