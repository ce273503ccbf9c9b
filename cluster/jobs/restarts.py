"""When a stage starts again, for every executor. An executor only says how a start ended, and acts on the verdict."""

import contextlib
from dataclasses import dataclass
from typing import Literal, Protocol

from cluster.jobs.executor import State
from gapsum.io import storage
from gapsum.io.folder import FILE_JOB_RECORD, is_owned
from gapsum.records.find import UNFINISHED_FOLDER
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.training.checkpoint.folder import finished_steps
from gapsum.training.run import LATEST_PART, RunFolder

MOST_FRUITLESS_STARTS = 3
_KINDS_THAT_SAVE = ("ranks", "ray")

# A signal may be a warning of the time limit, or anyone's request.
Stop = Literal["time limit", "signal", "preemption"]


class Restartable(Protocol):
    """What the policy needs to know of a stage."""

    @property
    def kind(self) -> str: ...
    @property
    def folder(self) -> str | None: ...
    @property
    def is_check(self) -> bool: ...


@dataclass
class Tally:
    """What a stage's starts have used up."""

    failures: int = 0
    # Starts that reached the time limit since anything new was saved.
    fruitless: int = 0


@dataclass(frozen=True, kw_only=True)
class Setback:
    """A start that neither finished nor was cancelled."""

    # None where the process was lost.
    code: int | None
    cause: str
    stopped_by: Stop | None = None
    is_first_start: bool = True
    # `saved_work` from before the start.
    saved_before: object = None


def verdict(stage: Restartable, setback: Setback, tally: Tally, max_restarts: int) -> tuple[State, str]:
    """The stage's state, where "waiting" is to start again, and a line for its log. Updates `tally`."""
    stopped, failed = f"Stopped ({setback.cause}), and queued to continue.", f"Failed ({setback.cause})"
    saved_more = saved_work(stage.folder) != setback.saved_before
    if saved_more:
        tally.fruitless = 0
    if setback.stopped_by == "preemption":
        return "waiting", stopped
    if _would_recur(stage, setback):
        return "failed", f"{failed}. Another start would end the same way."
    if setback.stopped_by:
        if setback.stopped_by == "time limit" and stage.kind not in _KINDS_THAT_SAVE:
            return "failed", f"{failed}, and it cannot continue. Give it more --time."
        tally.fruitless += not saved_more
        if tally.fruitless < MOST_FRUITLESS_STARTS:
            return "waiting", stopped
        return "failed", f"Failed, since {tally.fruitless} starts saved nothing new. Give it more --time."
    tally.failures += 1
    if tally.failures <= max_restarts:
        return "waiting", f"{failed}. Restart {tally.failures} of {max_restarts}."
    return "failed", f"{failed}, with no restart left. The same submission continues it."


def _would_recur(stage: Restartable, setback: Setback) -> bool:
    """Bad input, divergence or a check's answer. A folder that an earlier, lost start still holds is none of them."""
    if stage.is_check and setback.code == JobFailedError.exit_code:
        return True
    folder = stage.folder
    with contextlib.suppress(GapsumError, OSError):
        if setback.code == GapsumError.exit_code:
            return setback.is_first_start or not (folder and is_owned(folder))
        return bool(stage.kind == "ranks" and folder and RunFolder(folder).has_diverged)
    return False


def saved_work(folder: str | None) -> object:
    """Changes with each checkpoint, each tar, each step of a corpus, each part of a run's data and each summary."""
    if folder is None:
        return None

    def whole_files(*inside: str, endings: tuple[str, ...] = (".tar", ".json")) -> list[str]:
        return [name for name in storage.list_names(storage.join(folder, *inside)) if name.endswith(endings)]

    try:
        records = (storage.join(folder, name) for name in (LATEST_PART, FILE_JOB_RECORD))
        return (
            whole_files(endings=(".tar",)),
            finished_steps(storage.join(folder, "checkpoints")),
            whole_files(UNFINISHED_FOLDER),
            [storage.read_json(path) for path in records if storage.exists(path)],
        )
    except (GapsumError, OSError):
        return None
