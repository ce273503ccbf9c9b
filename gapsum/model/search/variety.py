"""How several different outputs for one source are found. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variety:
    count: int
    # With a temperature they are samples. Without, each is the best of a group of diverse beams.
    temperature: float | None = None
    group_beams: int = 1
    # What a token's log probability loses for each beam of an earlier group that has just chosen it.
    diversity: float = 1.0
    seed: int = 0

    @property
    def rows(self) -> int:
        """For each source."""
        return self.count * self.group_beams
