"""What the doctor has found, as text and as the JSON that `gapsum plan` reads. Needs no torch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from gapsum.io import formats, storage
from gapsum.model.family import Size
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import table_text

_HOSTS_NAMED = 8


@dataclass(frozen=True)
class Speed:
    # Each path that was tried, and why it was dropped, if it was.
    fast_paths: dict[str, str | None]
    pass_tokens: int
    tokens_per_second: float
    flops_per_second: float
    peak_flops: float
    share_of_peak: float
    used_memory_bytes: int


@dataclass
class Rank:
    rank: int
    host: str
    torch: str
    # The version that torch was built for.
    cuda: str | None
    driver: str | None
    # None where the rank has none that works.
    gpu: str | None
    gpu_memory_bytes: int | None
    # Its part of the host's.
    cpus: float
    memory_bytes: int
    speed: Speed | None = None


@dataclass
class Problem:
    check: str
    message: str
    remedy: str
    # None of them, if it is the whole job's.
    ranks: list[int]


@dataclass
class Report:
    preset: str
    parameters: int
    folder: str
    ranks: list[Rank]
    # None for what has not been checked.
    folder_is_shared: bool | None = None
    bus_bytes_per_second: float | None = None
    problems: list[Problem] = field(default_factory=list)

    def add(self, check: str, message: str, remedy: str, rank: int | None = None) -> None:
        """A problem that many ranks have is told once."""
        same = (old for old in self.problems if (old.check, old.message, old.remedy) == (check, message, remedy))
        if (problem := next(same, None)) is None:
            self.problems.append(problem := Problem(check, message, remedy, []))
        if rank is not None:
            problem.ranks.append(rank)

    def as_json(self) -> dict[str, Any]:
        heading = {**formats.DOCTOR_REPORT.header, "ready": not self.problems}
        ranks = [formats.DOCTOR_RANK.dump(it) for it in self.ranks]
        ranks = [it | {"speed": it["speed"] and formats.DOCTOR_SPEED.dump(it["speed"])} for it in ranks]
        problems = [formats.DOCTOR_PROBLEM.dump(problem) for problem in self.problems]
        return heading | formats.DOCTOR_FINDINGS.dump(self) | {"ranks": ranks, "problems": problems}

    @classmethod
    def read(cls, path: str) -> "Report":
        stored = storage.read_json(path)
        refusal = GapsumError(f"{path} is not a whole report of the doctor. `gapsum doctor --out FILE` writes one.")
        if not isinstance(stored, dict) or stored.get("format") != formats.DOCTOR_REPORT.name:
            raise refusal
        formats.DOCTOR_REPORT.check(path, stored)
        try:
            report = formats.DOCTOR_FINDINGS.load(cls, stored)
            ranks = (
                it | {"speed": it["speed"] and formats.DOCTOR_SPEED.load(Speed, it["speed"])} for it in stored["ranks"]
            )
            report.ranks = [formats.DOCTOR_RANK.load(Rank, rank) for rank in ranks]
            report.problems = [formats.DOCTOR_PROBLEM.load(Problem, problem) for problem in stored["problems"]]
            figures = [len(report.ranks), report.parameters, report.bus_bytes_per_second or 1]
            for rank in report.ranks:
                figures.append(rank.gpu_memory_bytes or rank.memory_bytes)
                if speed := rank.speed:
                    figures += [speed.pass_tokens, speed.tokens_per_second, speed.flops_per_second, speed.peak_flops]
            if report.preset in get_args(Size) and all(0 < figure < math.inf for figure in figures):
                return report
        except (KeyError, TypeError):
            pass
        raise refusal

    def as_text(self) -> str:
        builds = (f"{it.torch} (CUDA {it.cuda or 'none'}, driver {it.driver or 'none'})" for it in self.ranks)
        bus = self.bus_bytes_per_second
        lone = "nothing to measure on one rank" if len(self.ranks) == 1 else "not measured"
        shared = {True: "every rank can write and read it", False: "see below", None: "not checked"}
        lines = [
            f"torch       {'; '.join(dict.fromkeys(builds))}",
            f"folder      {self.folder}: {shared[self.folder_is_shared]}",
            f"all-reduce  {f'{bus / 1e9:,.2f} GB/s of bus bandwidth' if bus else lone}",
            f"fast paths  {self._fast_paths()}",
            f"preset      {self.preset}, {self.parameters:,} parameters",
            "",
            self._table(),
            "",
        ]
        for problem in self.problems:
            lines += [f"Problem{self._where(problem.ranks)}: {problem.message}", f"  Remedy: {problem.remedy}"]
        return "\n".join([*lines, "Not ready." if self.problems else "Ready."])

    def _fast_paths(self) -> str:
        tried = [rank.speed.fast_paths for rank in self.ranks if rank.speed]
        names = dict.fromkeys(name for paths in tried for name in paths)
        said = [name + " (dropped)" * any(paths.get(name) for paths in tried) for name in names]
        return ", ".join(said) or ("none for this device" if tried else "not checked")

    def _table(self) -> str:
        rows = [("rank", "host", "device", "CPUs", "host memory", "tokens/s", "of peak")]
        rows += [
            (
                str(it.rank),
                it.host,
                it.gpu or "CPU",
                f"{it.cpus:.3g}",
                f"{it.memory_bytes / 1e9:,.1f} GB",
                f"{it.speed.tokens_per_second:,.0f}" if it.speed else "",
                f"{it.speed.share_of_peak:.1%}" if it.speed else "",
            )
            for it in self.ranks
        ]
        return table_text(rows)

    def _where(self, ranks: Sequence[int]) -> str:
        if not ranks:
            return ""
        runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda it: it[1] - it[0])]
        spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        hosts = list(dict.fromkeys(it.host for it in self.ranks if it.rank in ranks))
        more = f" and {len(hosts) - _HOSTS_NAMED} more" * (len(hosts) > _HOSTS_NAMED)
        return f" of rank{'s' * (len(ranks) > 1)} {spans} on {', '.join(hosts[:_HOSTS_NAMED])}{more}"
