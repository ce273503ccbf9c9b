"""What gapsum needs from a scheduler."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage
from gapsum.commands.settings import setting
from gapsum.io import storage

# JSON that finds a submitted stage again, from any process on the same machine.
Handle = Mapping[str, Any]
State = Literal["waiting", "running", "finished", "failed", "cancelled", "unknown"]
LIVE: tuple[State, ...] = ("waiting", "running")

EXECUTORS = {"slurm": "cluster.slurm.executor:Slurm", "ray": "cluster.ray_jobs.executor:RayJobs"}


@dataclass(frozen=True, kw_only=True)
class SubmitSettings(Resources):
    command: tuple[str, ...] = setting("a gapsum command line, after --", positional=True)
    profile: str | None = setting(
        "the site's defaults for these flags (default: $GAPSUM_PROFILE, or ~/.config/gapsum/site.toml)",
        None,
        metavar="FILE.toml",
    )
    at_once: int | None = setting("the most cells of a sweep that run at one time (default: 16)", None, minimum=1)
    max_restarts: int | None = setting("how often a job starts again after a failure (default: 3)", None, minimum=0)
    dry_run: bool = setting("print what would be submitted, and change nothing", False)
    wait: bool = setting("return when the work has ended, with its outcome as the exit code", False)


S = TypeVar("S", bound=SubmitSettings)


class Executor(ABC, Generic[S]):
    """Stages come in order, with their resources resolved, and wait only for each other.

    `workplace` is a folder on the shared file system for scripts and logs.
    """

    Settings: ClassVar[type[SubmitSettings]]

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.at_once = settings.at_once or 16
        self.max_restarts = 3 if settings.max_restarts is None else settings.max_restarts

    @abstractmethod
    def describe(self, stages: Sequence[Stage], workplace: str) -> str:
        """What `submit` would hand over. Needs no scheduler."""

    @abstractmethod
    def submit(self, stages: Sequence[Stage], workplace: str) -> dict[str, Handle]:
        """By stage. If it fails, nothing stays queued."""

    @staticmethod
    @abstractmethod
    def states(handles: Sequence[Handle]) -> list[State]: ...

    @staticmethod
    @abstractmethod
    def cancel(handles: Sequence[Handle]) -> None:
        """Running stages save, and none starts again."""

    @staticmethod
    @abstractmethod
    def log(handle: Handle) -> str:
        """All that the stage has printed so far, over all its starts."""


def read_log(path: str) -> str:
    """Empty until something is written."""
    return storage.read_bytes(path).decode(errors="replace") if storage.exists(path) else ""


def executor_class(name: str) -> type[Executor[Any]]:
    return pkgutil.resolve_name(EXECUTORS[name])
