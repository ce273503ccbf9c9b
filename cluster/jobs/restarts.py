"""Decides whether a stage is restarted. An executor only says how an attempt ended, and acts on the decision."""

import contextlib
from dataclasses import dataclass
from typing import Literal

from cluster.jobs.executor import State
from cluster.jobs.stage import Stage
from gapsum.io.folder import is_owned
from gapsum.runtime.errors import GapsumError, JobFailedError

MAX_RESTARTS_WITHOUT_PROGRESS = 3
# Commands of these kinds save when they are stopped, and continue from there.
_RESUMABLE_KINDS = ("ranks", "ray")

# A "signal" may be the scheduler's warning of the time limit, or anyone's request to stop.
StopReason = Literal["time limit", "signal", "preemption"]


@dataclass
class RestartCounts:
    """Counts what a stage's attempts have used up."""

    failures: int = 0
    # The attempts that were stopped by the time limit or a signal since the stage last saved anything new.
    restarts_without_progress: int = 0


@dataclass(frozen=True, kw_only=True)
class FailedAttempt:
    """Describes an attempt at a stage that neither finished nor was cancelled."""

    # None if the process was lost.
    exit_code: int | None
    # A few words for the log.
    cause: str
    stopped_by: StopReason | None = None
    is_first_attempt: bool = True
    # What `saved_work` returned before the attempt.
    saved_before: object = None


def decide_restart(stage: Stage, attempt: FailedAttempt, counts: RestartCounts, max_restarts: int) -> tuple[State, str]:
    """Update `counts`, and return the stage's new state and a line for its log. The state "waiting" means a restart."""
    stopped = f"Stopped ({attempt.cause}), and queued to continue."
    failed = f"Failed ({attempt.cause})"
    has_saved_more = saved_work(stage) != attempt.saved_before
    if has_saved_more:
        counts.restarts_without_progress = 0

    if attempt.stopped_by == "preemption":
        return "waiting", stopped
    if _would_fail_again(stage, attempt):
        return "failed", f"{failed}. Another start would end the same way."
    if attempt.stopped_by == "time limit" and stage.kind not in _RESUMABLE_KINDS:
        return "failed", f"{failed}, and it cannot continue. Give it more --time."
    if attempt.stopped_by:
        if not has_saved_more:
            counts.restarts_without_progress += 1
        if counts.restarts_without_progress < MAX_RESTARTS_WITHOUT_PROGRESS:
            return "waiting", stopped
        cause = f"{counts.restarts_without_progress} starts saved nothing new"
        return "failed", f"Failed, since {cause}. Give it more --time."

    counts.failures += 1
    if counts.failures <= max_restarts:
        return "waiting", f"{failed}. Restart {counts.failures} of {max_restarts}."
    return "failed", f"{failed}, with no restart left. The same submission continues it."


def _would_fail_again(stage: Stage, attempt: FailedAttempt) -> bool:
    """Return whether the attempt failed for bad input, for divergence, or for a check's finding."""
    if stage.is_check and attempt.exit_code == JobFailedError.exit_code:
        return True
    with contextlib.suppress(GapsumError, OSError):
        if attempt.exit_code != GapsumError.exit_code:
            return stage.progress().has_diverged
        if attempt.is_first_attempt or stage.folder is None:
            return True
        # A folder that an earlier, lost attempt still holds is refused like bad input, but will come free.
        return not is_owned(stage.folder)
    return False


def saved_work(stage: Stage) -> object:
    """Return a value that changes whenever the stage saves more work, or None if its folder cannot be read."""
    try:
        return stage.progress().saved_work
    except (GapsumError, OSError):
        return None
