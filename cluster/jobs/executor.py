"""Defines what gapsum needs from a scheduler. `cluster.slurm` and `cluster.ray_jobs` provide it."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage
from gapsum.commands.settings import setting
from gapsum.io import storage

# JSON by which an executor finds a submitted stage again, from any process on the same machine.
Handle = Mapping[str, Any]
State = Literal["waiting", "running", "finished", "failed", "cancelled", "unknown"]
# The states of a stage that has not ended.
LIVE: tuple[State, ...] = ("waiting", "running")

# The classes are named by strings, since their modules import this one.
EXECUTORS = {"slurm": "cluster.slurm.executor:SlurmExecutor", "ray": "cluster.ray_jobs.executor:RayExecutor"}


@dataclass(frozen=True, kw_only=True)
class SubmitSettings(Resources):
    """Holds the flags of `gapsum submit` that all executors share."""

    command: tuple[str, ...] = setting("a gapsum command line, after --", positional=True)
    profile: str | None = setting(
        "the site's defaults for these flags (default: $GAPSUM_PROFILE, or ~/.config/gapsum/site.toml)",
        None,
        metavar="FILE.toml",
    )
    at_once: int | None = setting("run at most N cells of a sweep at one time (default: 16)", None, minimum=1)
    max_restarts: int | None = setting("restart a job at most N times after failures (default: 3)", None, minimum=0)
    dry_run: bool = setting("print what would be submitted, and change nothing", False)
    wait: bool = setting("wait until the job has ended, and exit with 1 unless every stage finished", False)


S = TypeVar("S", bound=SubmitSettings)


class Executor(ABC, Generic[S]):
    """Hands stages to a scheduler, and later asks about them or cancels them.

    The stages come in order, with their resources resolved, and wait only for each other.
    `jobs_folder` is a folder on the shared file system for scripts and logs.
    """

    Settings: ClassVar[type[SubmitSettings]]

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.at_once = 16 if settings.at_once is None else settings.at_once
        self.max_restarts = 3 if settings.max_restarts is None else settings.max_restarts

    @abstractmethod
    def describe(self, stages: Sequence[Stage], jobs_folder: str) -> str:
        """Return the text of a dry run, which shows what `submit` would hand over. This needs no scheduler."""

    @abstractmethod
    def submit(self, stages: Sequence[Stage], jobs_folder: str) -> dict[str, Handle]:
        """Queue the stages, and return their handles by name. If this fails, nothing stays queued."""

    @staticmethod
    @abstractmethod
    def states(handles: Sequence[Handle]) -> list[State]:
        """Return the state of each stage."""

    @staticmethod
    @abstractmethod
    def cancel(handles: Sequence[Handle]) -> None:
        """Cancel the stages. Those that run save first, and none starts again."""

    @staticmethod
    def withdraw(handles: Sequence[Handle]) -> None:
        """Take pruned stages out of the queue, if they would otherwise wait for resources only to be skipped."""

    @staticmethod
    @abstractmethod
    def log(handle: Handle) -> str:
        """Return all that the stage has printed so far, over all its attempts."""


def executor_class(name: str) -> type[Executor[Any]]:
    """Import and return the executor of that name."""
    return pkgutil.resolve_name(EXECUTORS[name])


def any_live(states: Iterable[State]) -> bool:
    """Return whether any of these stages is waiting or running."""
    return any(state in LIVE for state in states)


def read_log(path: str) -> str:
    """Return the text of a log, which is empty if the file does not exist yet."""
    return storage.read_bytes(path).decode(errors="replace") if storage.exists(path) else ""
