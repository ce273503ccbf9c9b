"""Decides when each stage of a Ray job starts, and what follows when it ends. Needs no Ray."""

import collections
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from cluster.jobs.executor import LIVE, State, any_live, read_log
from cluster.jobs.restarts import FailedAttempt, RestartCounts, StopReason, decide_restart, saved_work
from cluster.ray_jobs.folder import BEGUN, STOP, AttemptFolder, AttemptResult, JobFolder, JobPlan, RayStage
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.progress import format_duration, say

# Workers take up to this long to start even where there is room, so a shorter wait is not logged.
_NORMAL_WAIT_SECONDS = 60


class StageRunner(Protocol):
    """Declares what the schedule needs of a cluster."""

    def launch(self, stage: RayStage, attempt_folder: AttemptFolder) -> Any:
        """Queue an attempt at the stage, and return a task for `result` and `withdraw`."""

    def result(self, task: Any) -> AttemptResult | None:
        """Return how the task ended, or None if it has not."""

    def withdraw(self, task: Any) -> None:
        """Cancel a task whose command has not begun."""

    def shortage(self, stage: RayStage) -> str | None:
        """Return why the stage could not run even if the cluster were idle, or None if it could."""


@dataclass
class _Attempt:
    """Describes an attempt that is queued or running."""

    folder: AttemptFolder
    saved_before: object
    task: Any
    queued_at: float
    # The reason that was last written to the log.
    reason_to_wait: str | None = None


@dataclass
class _TrackedStage:
    """Holds a stage and all that has happened to it."""

    number: int
    stage: RayStage
    state: State = "waiting"
    attempt: _Attempt | None = None
    attempt_count: int = 0
    restart_counts: RestartCounts = field(default_factory=RestartCounts)


class StageScheduler:
    """Takes the stages of a plan to their ends, a little with each call of `advance`."""

    def __init__(self, folder: JobFolder, plan: JobPlan, cluster: StageRunner) -> None:
        self._folder = folder
        self._plan = plan
        self._cluster = cluster
        self._stages = {stage.name: _TrackedStage(number, stage) for number, stage in enumerate(plan.stages)}
        self._cancelled: set[int] = set()
        self._saved_states: list[State] | None = None

    @property
    def states(self) -> list[State]:
        """Return the state of each stage."""
        return [tracked.state for tracked in self._stages.values()]

    def cancel_all(self) -> None:
        """Have the next call of `advance` cancel every stage."""
        self._cancelled |= set(range(len(self._stages)))

    def advance(self) -> bool:
        """Check on the running stages, start those that are ready, and return whether any has yet to end."""
        with _ignoring_disk_errors():
            self._cancelled |= self._folder.to_cancel()
        for tracked in self._stages.values():
            if tracked.attempt:
                with _ignoring_disk_errors():
                    self._check_attempt(tracked, tracked.attempt)
        self._start_ready_stages()

        states = self.states
        if states != self._saved_states:
            with _ignoring_disk_errors():
                self._folder.save_states(states)
                self._saved_states = states
        return any_live(states)

    def _start_ready_stages(self) -> None:
        """Start the waiting stages whose turn has come, up to `at_once` of a family. End those that cannot run."""
        launched = collections.Counter(tracked.stage.family for tracked in self._stages.values() if tracked.attempt)
        for tracked in self._stages.values():
            if tracked.state != "waiting" or tracked.attempt:
                continue
            stage = tracked.stage
            awaited = [self._stages[name] for name in stage.after]
            unsuccessful = [other for other in awaited if other.state not in (*LIVE, "finished")]
            has_room = stage.family is None or launched[stage.family] < self._plan.at_once
            if tracked.number in self._cancelled:
                _end_stage(tracked, "cancelled", "Cancelled. The same submission continues it.")
            elif unsuccessful and not stage.despite_failures:
                blocker = unsuccessful[0]
                outcome = "failed" if blocker.state == "failed" else "was cancelled"
                _end_stage(tracked, blocker.state, f"It waits for {blocker.stage.name}, which {outcome}.")
            elif has_room and not any_live(other.state for other in awaited):
                if reason := stage.reason_to_skip():
                    _end_stage(tracked, "finished", f"Pruned. {reason}")
                else:
                    self._launch(tracked)
                    launched[stage.family] += 1

    def _launch(self, tracked: _TrackedStage) -> None:
        tracked.attempt_count += 1
        folder = self._folder.attempt_folder(tracked.number, tracked.attempt_count)
        saved_before = saved_work(tracked.stage)
        task = self._cluster.launch(tracked.stage, folder)
        tracked.attempt = _Attempt(folder, saved_before, task, queued_at=time.monotonic())

    def _check_attempt(self, tracked: _TrackedStage, attempt: _Attempt) -> None:
        """Act on an attempt that has ended, has begun, or is still queued."""
        is_cancelled = tracked.number in self._cancelled
        result = self._cluster.result(attempt.task)
        if result is not None:
            self._conclude_attempt(tracked, attempt, result)
            storage.remove(attempt.folder.path)
        elif tracked.state == "running" or attempt.folder.has_mark(BEGUN):
            tracked.state = "running"
            if is_cancelled:
                attempt.folder.add_mark(STOP)
        elif is_cancelled:
            self._cluster.withdraw(attempt.task)
            tracked.attempt = None
        else:
            self._log_reason_to_wait(tracked.stage, attempt)

    def _log_reason_to_wait(self, stage: RayStage, attempt: _Attempt) -> None:
        """Write to the stage's log why it has not begun, unless that reason was the last one written."""
        reason = self._cluster.shortage(stage)
        if reason is None and time.monotonic() - attempt.queued_at > _NORMAL_WAIT_SECONDS:
            reason = "Ray has not started it yet. Other work may hold what it needs; see `ray status`."
        if reason and reason != attempt.reason_to_wait:
            stage.write_to_log(reason)
            attempt.reason_to_wait = reason

    def _conclude_attempt(self, tracked: _TrackedStage, attempt: _Attempt, result: AttemptResult) -> None:
        """End the stage, or leave it waiting: for its next attempt, or for `_start_ready_stages` to cancel it."""
        stage = tracked.stage
        _copy_node_logs(stage, attempt.folder)
        tracked.state = "waiting"
        tracked.attempt = None
        if result.exit_code == 0:
            _end_stage(tracked, "finished", "Finished.")
        elif tracked.number not in self._cancelled:
            failure = _failed_attempt(tracked, attempt, result)
            state, message = decide_restart(stage, failure, tracked.restart_counts, self._plan.max_restarts)
            if state == "waiting":
                stage.write_to_log(message)
            else:
                _end_stage(tracked, state, message)


def _end_stage(tracked: _TrackedStage, state: State, message: str) -> None:
    tracked.state = state
    tracked.stage.write_to_log(message)
    say(f"{tracked.stage.name}: {message}")


def _ignoring_disk_errors() -> contextlib.suppress:
    """Let the driver outlive a full disk, since it would take all stages with it. The next `advance` tries again."""
    return contextlib.suppress(GapsumError, OSError)


def _failed_attempt(tracked: _TrackedStage, attempt: _Attempt, result: AttemptResult) -> FailedAttempt:
    """Describe an unsuccessful attempt for the restart policy."""
    stopped_by: StopReason | None = None
    cause = result.cause
    if result.out_of_time:
        stopped_by = "time limit"
        cause = f"it reached its time limit of {format_duration(tracked.stage.time_limit_seconds or 0)}"
    elif result.exit_code == StoppedError.exit_code:
        # Within its time limit, a command is stopped only by a node that is shutting down, or by a person.
        stopped_by = "preemption"
    return FailedAttempt(
        exit_code=result.exit_code,
        cause=cause,
        stopped_by=stopped_by,
        is_first_attempt=tracked.attempt_count == 1,
        saved_before=attempt.saved_before,
    )


def _copy_node_logs(stage: RayStage, attempt_folder: AttemptFolder) -> None:
    """Append what the nodes after the first have printed to the stage's log."""
    for node in range(1, stage.nodes):
        with _ignoring_disk_errors():
            if text := read_log(attempt_folder.node_log_path(node)).rstrip():
                stage.write_to_log(f"Node {node} printed:\n{text}")
