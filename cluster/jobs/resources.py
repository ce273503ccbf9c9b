"""Defines the machines, GPUs, CPUs, memory and time that a stage asks for."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Self

from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError

_MEMORY = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT])i?B?", re.IGNORECASE)
_TIME = re.compile(r"\d+(:\d+){0,2}|\d+-\d+(:\d+){0,2}")
_BYTES_PER_UNIT = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True, kw_only=True)
class Resources(Settings):
    """Says what a stage asks for. None leaves the choice to the site's profile, and then to the scheduler."""

    nodes: int | None = setting(
        "number of machines, for training and for commands that run on Ray (default: 1)",
        None,
        minimum=1,
        topic="Resources",
    )
    gpus: int | None = setting("GPUs on each machine; training gets a rank for each (default: 0)", None, minimum=0)
    cpus: int | None = setting("CPUs on each machine", None, minimum=1)
    memory: str | None = setting("memory on each machine, such as 64G", None, metavar="SIZE")
    time: str | None = setting("time limit, as MINUTES, HH:MM:SS or DAYS-HH:MM:SS", None, metavar="TIME")

    def _check_together(self) -> None:
        if self.memory is not None and not _MEMORY.fullmatch(self.memory):
            raise GapsumError(f"--memory needs a number and a unit, such as 500M or 64G, not '{self.memory}'.")
        if self.time is not None and not (_TIME.fullmatch(self.time) and time_in_seconds(self.time) > 0):
            raise GapsumError(f"--time must be MINUTES, HH:MM:SS or DAYS-HH:MM:SS, not '{self.time}'.")

    def _with_defaults(self, defaults: "Resources") -> Self:
        """Return a copy in which every resource that is None has the value from `defaults`."""
        unset = [field.name for field in dataclasses.fields(Resources) if getattr(self, field.name) is None]
        return dataclasses.replace(self, **{name: getattr(defaults, name) for name in unset})


def memory_in_bytes(memory: str) -> int:
    """Convert a size that `Resources` has accepted, such as 64G, to bytes."""
    match = _MEMORY.fullmatch(memory)
    assert match
    amount, unit = match.groups()
    return int(float(amount) * _BYTES_PER_UNIT[unit.upper()])


def time_in_seconds(time: str) -> int:
    """Convert a time limit to seconds, as Slurm reads it: MM, MM:SS, HH:MM:SS, or DAYS-HH[:MM[:SS]]."""
    days, _, clock = time.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    starts_with_hours = bool(days) or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    clock_seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(days or 0) * 86400 + clock_seconds
