"""A `DoctorReport` holds what the doctor has found.

It is shown as text, and stored as the JSON that `gapsum plan` reads. This module needs no torch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from gapsum.io import formats, storage
from gapsum.model.family import ModelSize
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import format_table

_MAX_HOSTS_NAMED = 8


@dataclass(frozen=True)
class RankSpeed:
    """This holds the measurements of one rank that trained alone."""

    # Each fast path that was tried has None if it is used, and otherwise the reason why it was dropped.
    fast_paths: dict[str, str | None]
    pass_tokens: int  # the size of a micro-batch
    tokens_per_second: float
    flops_per_second: float
    peak_flops: float
    share_of_peak: float  # the MFU
    used_memory_bytes: int


@dataclass
class RankReport:
    """This is one rank's entry in the report."""

    rank: int
    host: str
    # These three are versions. `cuda` is the one that torch was built for.
    torch: str
    cuda: str | None
    driver: str | None
    # These are None if the rank has no GPU that works.
    gpu: str | None
    gpu_memory_bytes: int | None
    # These are the rank's part of its host's CPUs and memory.
    cpus: float
    memory_bytes: int
    speed: RankSpeed | None = None


@dataclass
class Problem:
    """A problem is something that a check found wrong, with its remedy."""

    check: str
    message: str
    remedy: str
    # This is empty for a problem of the whole job.
    ranks: list[int]


@dataclass
class DoctorReport:
    """A report collects the results of all checks. The allocation is ready to train if there are no problems."""

    preset: str
    parameters: int
    folder: str
    ranks: list[RankReport]
    # These two are None until they have been checked.
    folder_is_shared: bool | None = None
    bus_bytes_per_second: float | None = None
    problems: list[Problem] = field(default_factory=list)

    def add_problem(self, check: str, message: str, remedy: str, rank: int | None = None) -> None:
        """Record a problem of one rank or of the whole job. A problem that several ranks have is listed once."""
        ranks = [] if rank is None else [rank]
        for problem in self.problems:
            if (problem.check, problem.message, problem.remedy) == (check, message, remedy):
                problem.ranks += ranks
                return
        self.problems.append(Problem(check, message, remedy, ranks))

    def has_problem(self, check: str) -> bool:
        """Return whether the check of this name has found a problem."""
        return any(problem.check == check for problem in self.problems)

    def as_json(self) -> dict[str, Any]:
        """Return the report in its stored form."""
        return {
            **formats.DOCTOR_REPORT.header,
            "ready": not self.problems,
            **formats.DOCTOR_FINDINGS.dump(self),
            "ranks": [_dump_rank(rank) for rank in self.ranks],
            "problems": [formats.DOCTOR_PROBLEM.dump(problem) for problem in self.problems],
        }

    @classmethod
    def read(cls, path: str) -> "DoctorReport":
        """Read a stored report. Raise if it is damaged, or has figures that no estimate could be made from."""
        stored = storage.read_json(path)
        refusal = GapsumError(f"{path} is not a whole report of the doctor. `gapsum doctor --out FILE` writes one.")
        if not isinstance(stored, dict) or stored.get("format") != formats.DOCTOR_REPORT.name:
            raise refusal
        formats.DOCTOR_REPORT.check(path, stored)
        try:
            report = formats.DOCTOR_FINDINGS.load(cls, stored)
            report.ranks = [_load_rank(rank) for rank in stored["ranks"]]
            report.problems = [formats.DOCTOR_PROBLEM.load(Problem, problem) for problem in stored["problems"]]
            is_plausible = report._is_plausible()
        except (KeyError, TypeError) as error:
            raise refusal from error
        if not is_plausible:
            raise refusal
        return report

    def _is_plausible(self) -> bool:
        """Return whether the preset is known, and every figure that `gapsum plan` uses is positive and finite."""
        figures: list[float] = [len(self.ranks), self.parameters]
        if self.bus_bytes_per_second:
            figures.append(self.bus_bytes_per_second)
        for rank in self.ranks:
            figures.append(rank.gpu_memory_bytes or rank.memory_bytes)
            if speed := rank.speed:
                figures += [speed.pass_tokens, speed.tokens_per_second, speed.flops_per_second, speed.peak_flops]
        return self.preset in get_args(ModelSize) and all(0 < figure < math.inf for figure in figures)

    def as_text(self) -> str:
        """Return the report as it is printed: a summary, a table of the ranks, the problems, and the verdict."""
        lines = [
            f"torch       {self._describe_builds()}",
            f"folder      {self.folder}: {self._describe_folder()}",
            f"all-reduce  {self._describe_bandwidth()}",
            f"fast paths  {self._describe_fast_paths()}",
            f"preset      {self.preset}, {self.parameters:,} parameters",
            "",
            self._rank_table(),
            "",
        ]
        for problem in self.problems:
            heading = f"Problem of {self._describe_ranks(problem.ranks)}" if problem.ranks else "Problem"
            lines += [f"{heading}: {problem.message}", f"  Remedy: {problem.remedy}"]
        lines.append("Not ready." if self.problems else "Ready.")
        return "\n".join(lines)

    def _describe_builds(self) -> str:
        builds = [f"{rank.torch} (CUDA {rank.cuda or 'none'}, driver {rank.driver or 'none'})" for rank in self.ranks]
        return "; ".join(dict.fromkeys(builds))

    def _describe_folder(self) -> str:
        if self.folder_is_shared is None:
            return "not checked"
        return "every rank can write and read it" if self.folder_is_shared else "see below"

    def _describe_bandwidth(self) -> str:
        if self.bus_bytes_per_second:
            return f"{self.bus_bytes_per_second / 1e9:,.2f} GB/s of bus bandwidth"
        return "nothing to measure on one rank" if len(self.ranks) == 1 else "not measured"

    def _describe_fast_paths(self) -> str:
        """List the fast paths that were tried, and mark those that any rank dropped."""
        paths_by_rank = [rank.speed.fast_paths for rank in self.ranks if rank.speed]
        if not paths_by_rank:
            return "not checked"
        descriptions = []
        for name in dict.fromkeys(name for paths in paths_by_rank for name in paths):
            was_dropped = any(paths.get(name) for paths in paths_by_rank)
            descriptions.append(f"{name} (dropped)" if was_dropped else name)
        return ", ".join(descriptions) if descriptions else "none for this device"

    def _rank_table(self) -> str:
        rows = [("rank", "host", "device", "CPUs", "host memory", "tokens/s", "MFU")]
        for rank in self.ranks:
            tokens_per_second = f"{rank.speed.tokens_per_second:,.0f}" if rank.speed else ""
            mfu = f"{rank.speed.share_of_peak:.1%}" if rank.speed else ""
            memory = f"{rank.memory_bytes / 1e9:,.1f} GB"
            rows.append(
                (str(rank.rank), rank.host, rank.gpu or "CPU", f"{rank.cpus:.3g}", memory, tokens_per_second, mfu)
            )
        return format_table(rows)

    def _describe_ranks(self, numbers: Sequence[int]) -> str:
        """Name these ranks and their hosts, as in "ranks 0-3, 8 on node1, node2"."""
        hosts = list(dict.fromkeys(rank.host for rank in self.ranks if rank.rank in numbers))
        host_names = ", ".join(hosts[:_MAX_HOSTS_NAMED])
        if len(hosts) > _MAX_HOSTS_NAMED:
            host_names += f" and {len(hosts) - _MAX_HOSTS_NAMED} more"
        noun = "ranks" if len(numbers) > 1 else "rank"
        return f"{noun} {_format_ranges(numbers)} on {host_names}"


def _dump_rank(rank: RankReport) -> dict[str, Any]:
    stored = formats.DOCTOR_RANK.dump(rank)
    if rank.speed:
        stored["speed"] = formats.DOCTOR_SPEED.dump(rank.speed)
    return stored


def _load_rank(stored: Mapping[str, Any]) -> RankReport:
    rank = formats.DOCTOR_RANK.load(RankReport, stored)
    if stored["speed"]:
        rank.speed = formats.DOCTOR_SPEED.load(RankSpeed, stored["speed"])
    return rank


def _format_ranges(numbers: Sequence[int]) -> str:
    """Write ascending numbers with each consecutive run as a range, as in "0-3, 8"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
