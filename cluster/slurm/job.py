"""Runs in a batch script: starts srun, passes on a request to stop, and requeues the job if it is to go on."""

import argparse
import contextlib
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from cluster.jobs.executor import State
from cluster.jobs.restarts import Setback, Stop, saved_work, verdict
from cluster.jobs.stage import Stage
from cluster.slurm.record import CANCELLED, SECOND_NODE, SIGNAL, STOPPING, WORKING_FOLDER, Record, exit_codes, note
from cluster.slurm.states import Standing, standing_of
from cluster.slurm.tools import call, node_address, shown
from gapsum.runtime.errors import GapsumError, JobFailedError, StoppedError
from gapsum.runtime.progress import say

_POLL_SECONDS = 0.25
_SECONDS_TO_CANCEL = 600
# A controller that is busy or restarting must not cost a run its place.
_RETRY_WAITS = (1, 2, 4, 8, 15, 30, 60)


class Job:
    def __init__(self, notes: Path, max_restarts: int, stage: Stage) -> None:
        self._notes, self._max_restarts, self._stage = notes, max_restarts, stage
        self._id = _own_id()
        self._start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._record = Record.read(notes.parent) or Record()
        self._saved_before = saved_work(self._stage.folder)
        self._stopped_at: float | None = None
        self._settled = False

    def run(self, srun: Sequence[str], wrapper: Sequence[str] = (), python: str = sys.executable) -> int:
        nodes = os.environ.get("SLURM_JOB_NODELIST")
        self._say(f"start {self._start + 1}, on {nodes}")
        self._save("running")
        if (self._notes / SIGNAL).exists() or self._is_cancelled():
            self._stopped_at = time.monotonic()
            return self._conclude(StoppedError.exit_code)
        task = [python, "-P", "-m", "cluster.slurm.task", str(self._notes), *self._stage.arguments]
        with subprocess.Popen([*srun, *wrapper, *task], env=self._task_environment()) as step:
            while step.poll() is None:
                self._attend_to_signals(step, is_wrapped=bool(wrapper))
                time.sleep(_POLL_SECONDS)
        return self._conclude(step.returncode and self._cause_of_end(step.returncode))

    def _task_environment(self) -> dict[str, str]:
        env = dict(os.environ)
        cpus = int(env.get("SLURM_CPUS_ON_NODE", 1)) * int(env.get("SLURM_JOB_NUM_NODES", 1)) // _task_count()
        env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK") or str(max(cpus, 1)))
        env |= {"PYTHONUNBUFFERED": "1", WORKING_FOLDER: os.getcwd()}
        if _task_count() > 1 and "MASTER_ADDR" not in env:
            env["MASTER_ADDR"] = node_address(0)
        if self._stage.kind == "ray" and _task_count() > 1:
            env[SECOND_NODE] = node_address(1)
            # srun hands its environment to the tasks directly, so the token reaches no file or command line.
            env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        return env

    def _attend_to_signals(self, step: subprocess.Popen[bytes], *, is_wrapped: bool) -> None:
        if (self._notes / SIGNAL).exists():
            (self._notes / SIGNAL).unlink()
            if self._stopped_at is None:
                self._stopped_at = time.monotonic()
                note(self._notes / STOPPING)
                # Slurm signals every process of a task, and a wrapper that does not catch it would die.
                if not is_wrapped:
                    step.send_signal(signal.SIGUSR1)
            # Once Slurm is ending the job, this process may be killed before the tasks have ended.
            if not self._settled and self._standing(waits=()) not in ("running", "preempted", None):
                self._conclude(StoppedError.exit_code)
        overdue = self._stopped_at is not None and time.monotonic() - self._stopped_at > _SECONDS_TO_CANCEL
        if overdue and not self._settled and self._is_cancelled():
            self._conclude(StoppedError.exit_code)

    def _cause_of_end(self, srun_code: int) -> int:
        codes = list(exit_codes(self._notes).values())
        if not codes and self._start == 0:  # Tasks that cannot see the notes leave none. Later, that is a node's fault.
            return srun_code if srun_code == GapsumError.exit_code else JobFailedError.exit_code
        if GapsumError.exit_code in codes:
            return GapsumError.exit_code
        if len(codes) == _task_count() and set(codes) <= {0, StoppedError.exit_code}:
            return max(codes)
        return JobFailedError.exit_code

    def _conclude(self, code: int) -> int:
        if code == 0:
            self._save("finished")
        elif not self._settled:
            self._settled = True
            state, message = self._verdict(code)
            self._say(message)
            if state == "waiting":
                self._requeue()
            else:
                self._save(state)
            if state == "cancelled":
                with contextlib.suppress(GapsumError):
                    call("scancel", "--quiet", self._id)
        return code

    def _verdict(self, code: int) -> tuple[State, str]:
        """What becomes of the job, where "waiting" is to be requeued, and why."""
        standing = "cancelled" if self._is_cancelled() else self._standing(_RETRY_WAITS)
        if standing == "cancelled":
            return "cancelled", "cancelled. The same submission continues it."
        if standing is None:
            return "failed", "not requeued, since Slurm does not answer. The same submission continues it."
        stopped_by: Stop | None = None
        cause = f"exit code {code}"
        if standing in ("requeued", "preempted", "evicted"):
            stopped_by, cause = "preemption", "requeued from outside" if standing == "requeued" else "preempted"
        elif code == StoppedError.exit_code or self._stopped_at is not None or standing == "timed out":
            # Slurm warns of the limit by a signal, which cannot be told from another.
            stopped_by = "time limit" if standing == "timed out" else "signal"
            cause = cause if code == GapsumError.exit_code else "the time limit or a signal"
        setback = Setback(
            code=code,
            cause=cause,
            stopped_by=stopped_by,
            is_first_start=self._start == 0,
            saved_before=self._saved_before,
        )
        return verdict(self._stage, setback, self._record, self._max_restarts)

    def _requeue(self) -> None:
        if not self._save("waiting"):
            self._say("not requeued after all, since its restarts cannot be counted.")
            return
        problem = "Slurm does not answer"
        for wait in (0, *_RETRY_WAITS):
            time.sleep(wait)
            # Slurm would requeue a cancelled job too.
            if (standing := self._standing(waits=())) == "requeued":
                return
            if standing == "cancelled":
                self._save("cancelled")
                return
            if standing:
                try:
                    call("scontrol", "requeue", self._id)
                    return
                except GapsumError as error:
                    problem = str(error)
                    if "disabled" in problem or "ermission" in problem:
                        break
        self._say(f"not requeued after all ({problem}). The same submission continues it.")
        self._save("failed")

    def _standing(self, waits: Sequence[float]) -> Standing | None:
        for wait in (0, *waits):
            time.sleep(wait)
            with contextlib.suppress(GapsumError):
                return standing_of(shown("job", self._id), self._start)
        return None

    def _is_cancelled(self) -> bool:
        return CANCELLED in os.listdir(self._notes.parent)  # NFS may remember that one name was absent.

    def _save(self, state: State) -> bool:
        self._record.state = state
        try:
            self._record.save(self._notes.parent)
        except (GapsumError, OSError) as error:
            self._say(str(error))
            return False
        return True

    def _say(self, message: str) -> None:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            say(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] Job {self._id}: {message}")


def _own_id() -> str:
    """An array's last task has the array's id, by which Slurm would requeue, cancel or show every task."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _task_count() -> int:
    env = os.environ
    return int(env.get("SLURM_JOB_NUM_NODES", 1)) * int(env.get("SLURM_NTASKS_PER_NODE", 1))


def main(arguments: Sequence[str]) -> int:
    """--notes=FOLDER --max-restarts=N [--wrapper=WORDS] [--python=PATH] srun OPTION... -- gapsum ARGUMENT..."""
    parser = argparse.ArgumentParser(usage=main.__doc__)
    parser.add_argument("--notes", type=Path, required=True)
    parser.add_argument("--max-restarts", type=int, required=True)
    parser.add_argument("--wrapper", type=shlex.split, default=[])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("srun", nargs=argparse.REMAINDER)
    divide = arguments.index("--")
    given = parser.parse_args(arguments[:divide])
    for number in (signal.SIGUSR1, signal.SIGTERM):  # For a signal to all of the job's processes.
        signal.signal(number, lambda *_: note(given.notes / SIGNAL))
    try:
        job = Job(given.notes, given.max_restarts, Stage.of(arguments[divide + 1 :]))
        return job.run(given.srun, given.wrapper, given.python)
    except (GapsumError, OSError) as error:
        say(f"gapsum: {error}")
        return getattr(error, "exit_code", 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
