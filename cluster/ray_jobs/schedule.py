"""Which stage of a Ray job starts when, and what follows when it ends. Needs no Ray."""

import collections
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from cluster.jobs.executor import LIVE, State, read_log
from cluster.jobs.restarts import Setback, Stop, Tally, saved_work, verdict
from cluster.ray_jobs.folder import BEGUN, STOP, Ending, JobFolder, JobPlan, Start, Work
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.progress import duration, say

# Workers take this long to start even where there is room.
_PATIENCE_SECONDS = 60


class Cluster(Protocol):
    def launch(self, work: Work, start: Start) -> Any:
        """Returns a ticket for `ending` and `withdraw`."""

    def ending(self, ticket: Any) -> Ending | None: ...

    def withdraw(self, ticket: Any) -> None: ...

    def shortage(self, work: Work) -> str | None:
        """Why it could not run even if the cluster were idle."""


@dataclass
class _Attempt:
    start: Start
    saved_before: object
    ticket: Any
    queued_at: float
    reason_to_wait: str | None = None


@dataclass
class _Stage:
    number: int
    work: Work
    state: State = "waiting"
    attempt: _Attempt | None = None
    starts: int = 0
    tally: Tally = field(default_factory=Tally)


class Schedule:
    def __init__(self, folder: JobFolder, plan: JobPlan, cluster: Cluster) -> None:
        self._folder, self._plan, self._cluster = folder, plan, cluster
        self._stages = {work.name: _Stage(number, work) for number, work in enumerate(plan.stages)}
        self._cancelled: set[int] = set()
        self._saved: list[State] | None = None

    @property
    def states(self) -> list[State]:
        return [stage.state for stage in self._stages.values()]

    def cancel_all(self) -> None:
        self._cancelled |= set(range(len(self._stages)))

    def advance(self) -> bool:
        """Do what is due. Returns whether any stage is still to end."""
        with _despite_disk_faults():
            self._cancelled |= self._folder.to_cancel()
        for stage in self._stages.values():
            if stage.attempt:
                with _despite_disk_faults():
                    self._watch(stage, stage.attempt)
        at_work = collections.Counter(stage.work.family for stage in self._stages.values() if stage.attempt)
        for stage in self._stages.values():
            if stage.state == "waiting" and not stage.attempt:
                family = stage.work.family
                self._consider(stage, has_room=family is None or at_work[family] < self._plan.at_once)
                at_work[family] += bool(stage.attempt)
        if (states := self.states) != self._saved:
            with _despite_disk_faults():
                self._folder.save_states(states)
                self._saved = states
        return any(state in LIVE for state in states)

    def _consider(self, stage: _Stage, *, has_room: bool) -> None:
        earlier = [self._stages[name] for name in stage.work.after]
        lost = [other for other in earlier if other.state not in (*LIVE, "finished")]
        if stage.number in self._cancelled:
            self._end(stage, "cancelled", "Cancelled. The same submission continues it.")
        elif lost and not stage.work.despite_failures:
            how = "failed" if lost[0].state == "failed" else "was cancelled"
            self._end(stage, lost[0].state, f"It waits for {lost[0].work.name}, which {how}.")
        elif has_room and not any(other.state in LIVE for other in earlier):
            stage.starts += 1
            start = self._folder.start(stage.number, stage.starts)
            saved = saved_work(stage.work.folder)
            stage.attempt = _Attempt(start, saved, self._cluster.launch(stage.work, start), time.monotonic())

    def _watch(self, stage: _Stage, attempt: _Attempt) -> None:
        if (ending := self._cluster.ending(attempt.ticket)) is not None:
            self._after(stage, attempt, ending)
            storage.remove(attempt.start.path)
        elif stage.state == "running" or attempt.start.has(BEGUN):
            stage.state = "running"
            if stage.number in self._cancelled:
                attempt.start.mark(STOP)
        elif stage.number in self._cancelled:
            self._cluster.withdraw(attempt.ticket)
            stage.attempt = None
        else:
            reason = self._cluster.shortage(stage.work)
            if reason is None and time.monotonic() - attempt.queued_at > _PATIENCE_SECONDS:
                reason = "Ray has not started it yet. Other work may hold what it needs; see `ray status`."
            if reason and reason != attempt.reason_to_wait:
                stage.work.note(reason)
                attempt.reason_to_wait = reason

    def _after(self, stage: _Stage, attempt: _Attempt, ending: Ending) -> None:
        """Settles the stage, or leaves it waiting for its next start."""
        work = stage.work
        _gather_logs(work, attempt.start)
        stage.state, stage.attempt = "waiting", None
        if ending.code == 0:
            self._end(stage, "finished", "Finished.")
        elif stage.number not in self._cancelled:
            state, message = verdict(work, _setback(stage, attempt, ending), stage.tally, self._plan.max_restarts)
            if state == "waiting":
                work.note(message)
            else:
                self._end(stage, state, message)

    def _end(self, stage: _Stage, state: State, message: str) -> None:
        stage.state = state
        stage.work.note(message)
        say(f"{stage.work.name}: {message}")


def _despite_disk_faults() -> contextlib.suppress:
    """The driver must outlive a full disk, or it would take all stages with it. The next round tries again."""
    return contextlib.suppress(GapsumError, OSError)


def _setback(stage: _Stage, attempt: _Attempt, ending: Ending) -> Setback:
    # Within its limit, a command is stopped only by a node that is shutting down, or by a person.
    stopped_by: Stop | None = "preemption" if ending.code == StoppedError.exit_code else None
    cause = ending.cause
    if ending.out_of_time:
        stopped_by, cause = "time limit", f"it reached its time limit of {duration(stage.work.seconds or 0)}"
    return Setback(
        code=ending.code,
        cause=cause,
        stopped_by=stopped_by,
        is_first_start=stage.starts == 1,
        saved_before=attempt.saved_before,
    )


def _gather_logs(work: Work, start: Start) -> None:
    for node in range(1, work.nodes):
        with _despite_disk_faults():
            if text := read_log(start.log_of(node)).rstrip():
                work.note(f"Node {node} printed:\n{text}")
