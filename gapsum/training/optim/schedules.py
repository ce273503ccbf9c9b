"""Schedules: from a step, counted from 1, to its learning rate. Each is plain data. Needs no torch."""

from dataclasses import dataclass
from typing import Protocol


class Schedule(Protocol):
    def rate(self, step: int) -> float: ...


@dataclass(frozen=True)
class InverseSqrt:
    """rate = peak * min(1, step / warmup) * √(decay_from / max(step, decay_from))"""

    peak: float
    warmup: int = 0
    decay_from: int = 10_000

    def rate(self, step: int) -> float:
        return self.peak * min(1, step / max(self.warmup, 1)) * (self.decay_from / max(step, self.decay_from)) ** 0.5
