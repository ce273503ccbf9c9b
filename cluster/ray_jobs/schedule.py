"""Which stage of a Ray job starts when, and what follows when it ends. Needs no Ray."""

import collections
import contextlib
import time
from dataclasses import dataclass
from typing import Any, Protocol

from cluster.jobs.executor import LIVE, State
from cluster.jobs.saved_work import MOST_FRUITLESS_STARTS, saved_work
from cluster.ray_jobs.folder import BEGUN, STOP, Ending, JobFolder, Plan, Start, Work
from gapsum.io import storage
from gapsum.io.folder import is_owned
from gapsum.runtime.errors import GapsumError, JobFailedError, StoppedError
from gapsum.runtime.progress import duration, say
from gapsum.training.run import RunFolder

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
    restarts: int = 0
    # What its last stop left, and how many stops in a row added nothing.
    saved: object = None
    fruitless: int = 0


class Schedule:
    def __init__(self, folder: JobFolder, plan: Plan, cluster: Cluster) -> None:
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
            stage.attempt = _Attempt(start, self._cluster.launch(stage.work, start), time.monotonic())

    def _watch(self, stage: _Stage, attempt: _Attempt) -> None:
        if (ending := self._cluster.ending(attempt.ticket)) is not None:
            self._after(stage, ending)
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

    def _after(self, stage: _Stage, ending: Ending) -> None:
        """Settles the stage, or leaves it waiting for its next start."""
        work, most = stage.work, self._plan.max_restarts
        assert stage.attempt
        _gather_logs(work, stage.attempt.start)
        stage.state, stage.attempt = "waiting", None
        cause = f"it reached its time limit of {duration(work.seconds or 0)}" if ending.out_of_time else ending.cause
        if ending.code == 0:
            self._end(stage, "finished", "Finished.")
        elif stage.number in self._cancelled:
            return
        elif ending.code == StoppedError.exit_code:
            before, stage.saved = stage.saved, saved_work(work.folder)
            stage.fruitless = stage.fruitless + 1 if ending.out_of_time and stage.saved == before else 0
            if stage.fruitless < MOST_FRUITLESS_STARTS:
                work.note(f"Stopped ({cause}), and queued to continue.")
            else:
                self._end(
                    stage, "failed", f"Failed, since {stage.fruitless} starts saved nothing new. Give more --time."
                )
        elif ending.out_of_time and work.kind not in ("ranks", "ray"):
            self._end(stage, "failed", f"Failed ({cause}), and it cannot continue. Give a longer --time.")
        elif _is_lasting(stage, ending):
            self._end(stage, "failed", f"Failed ({cause}). Another start would end the same way.")
        elif stage.restarts < most:
            stage.restarts += 1
            work.note(f"Failed ({cause}). Restart {stage.restarts} of {most}.")
        else:
            self._end(stage, "failed", f"Failed ({cause}), with no restart left. The same submission continues it.")

    def _end(self, stage: _Stage, state: State, message: str) -> None:
        stage.state = state
        stage.work.note(message)
        say(f"{stage.work.name}: {message}")


def _despite_disk_faults() -> contextlib.suppress:
    """The driver must outlive a full disk, or it would take all stages with it. The next round tries again."""
    return contextlib.suppress(GapsumError, OSError)


def _is_lasting(stage: _Stage, ending: Ending) -> bool:
    """Bad input, divergence or a check's answer. A folder that an earlier start holds, out of Ray's reach, is none."""
    if stage.work.is_check and ending.code == JobFailedError.exit_code:
        return True
    folder = stage.work.folder
    with _despite_disk_faults():
        if ending.code == GapsumError.exit_code:
            return not (stage.restarts and folder and is_owned(folder))
        return bool(stage.work.kind == "ranks" and folder and RunFolder(folder).config.get("diverged"))
    return False


def _gather_logs(work: Work, start: Start) -> None:
    for node in range(1, work.nodes):
        with _despite_disk_faults():
            if text := storage.read_bytes(start.log_of(node)).decode(errors="replace").rstrip():
                work.note(f"Node {node} printed:\n{text}")
