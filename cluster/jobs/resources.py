"""What a command gets of a cluster."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Self

from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError

_MEMORY = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT])i?B?", re.IGNORECASE)
_TIME = re.compile(r"\d+(:\d+){0,2}|\d+-\d+(:\d+){0,2}")


@dataclass(frozen=True, kw_only=True)
class Resources(Settings):
    """None leaves the choice to the site's profile, and then to the scheduler."""

    nodes: int | None = setting(
        "machines, for training and for commands that run on Ray (default: 1)", None, minimum=1, topic="Resources"
    )
    gpus: int | None = setting("GPUs on each machine; training gets a rank for each (default: 0)", None, minimum=0)
    cpus: int | None = setting("CPUs on each machine", None, minimum=1)
    memory: str | None = setting("memory on each machine, such as 64G", None, metavar="SIZE")
    time: str | None = setting("time limit, as MINUTES, HH:MM:SS or DAYS-HH:MM:SS", None, metavar="TIME")

    def _check_together(self) -> None:
        if self.memory is not None and not _MEMORY.fullmatch(self.memory):
            raise GapsumError(f"--memory needs a number and a unit, such as 500M or 64G, not '{self.memory}'.")
        if self.time is not None and not (_TIME.fullmatch(self.time) and seconds_of(self.time)):
            raise GapsumError(f"--time must be MINUTES, HH:MM:SS or DAYS-HH:MM:SS, not '{self.time}'.")

    def _over(self, defaults: "Resources") -> Self:
        unset = [field.name for field in dataclasses.fields(Resources) if getattr(self, field.name) is None]
        return dataclasses.replace(self, **{name: getattr(defaults, name) for name in unset})


def bytes_of(memory: str) -> int:
    match = _MEMORY.fullmatch(memory)
    assert match
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2].upper()) + 1))


def seconds_of(time: str) -> int:
    """As Slurm reads it: after days come hours, and otherwise the first of one or two numbers is minutes."""
    days, _, clock = time.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))
