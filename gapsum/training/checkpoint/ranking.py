"""A run's best validations so far. It is saved in every checkpoint."""

from dataclasses import dataclass, field


@dataclass
class Ranking:
    # [criterion, step], the lowest criterion first, and on a tie the earlier step.
    best: list[list[float]] = field(default_factory=list)
    validations_since_best: int = 0

    def add(self, step: int, criterion: float, keep: int) -> None:
        self.best = sorted([*self.best, [criterion, step]])[:keep]
        self.validations_since_best = 0 if self.steps[:1] == [step] else self.validations_since_best + 1

    @property
    def steps(self) -> list[int]:
        return [int(step) for _, step in self.best]
