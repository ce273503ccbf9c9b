"""Runs inside a batch script. It starts srun, passes on a request to stop, and requeues the job if it is to go on.

Queued scripts start this module by its name, so its path and its arguments must stay as they are.
"""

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
from cluster.jobs.restarts import FailedAttempt, StopReason, decide_restart, saved_work
from cluster.jobs.stage import Stage
from cluster.slurm.record import (
    CANCELLED_FILE,
    SECOND_NODE_VARIABLE,
    SIGNAL_FILE,
    STOPPING_FILE,
    WORKING_FOLDER_VARIABLE,
    SlurmRecord,
    read_exit_codes,
    touch_marker,
)
from cluster.slurm.tools import JobCondition, job_condition, node_address, run_tool
from gapsum.runtime.errors import GapsumError, JobFailedError, StoppedError
from gapsum.runtime.progress import say

_USAGE = "--notes=FOLDER --max-restarts=N [--wrapper=WORDS] [--python=PATH] srun OPTION... -- gapsum ARGUMENT..."
_POLL_SECONDS = 0.25
# The tasks of a cancelled job get so long to save before Slurm is told to end them.
_SAVING_SECONDS = 600
# The seconds to wait before each try. A controller that is busy or restarting must not cost a run its place.
_RETRY_WAITS = (0, 1, 2, 4, 8, 15, 30, 60)


class JobSupervisor:
    """Runs one attempt of a Slurm job, and decides what follows it."""

    def __init__(self, attempt_folder: Path, max_restarts: int, stage: Stage) -> None:
        self._attempt_folder = attempt_folder
        self._job_folder = attempt_folder.parent
        self._max_restarts = max_restarts
        self._stage = stage
        self._job_id = _job_id()
        self._restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._record = SlurmRecord.read(self._job_folder) or SlurmRecord()
        self._saved_before = saved_work(stage)
        self._stop_requested_at: float | None = None
        # Whether it has been decided what follows this attempt. That may happen before the tasks have ended.
        self._is_decided = False

    def run(self, srun: Sequence[str], wrapper: Sequence[str] = (), python: str = sys.executable) -> int:
        """Run the stage as srun's tasks, and return the exit code for the batch script."""
        self._log(f"start {self._restart_count + 1}, on {os.environ.get('SLURM_JOB_NODELIST')}")
        self._save_state("running")
        if (self._attempt_folder / SIGNAL_FILE).exists() or self._is_cancelled():
            self._stop_requested_at = time.monotonic()
            code = StoppedError.exit_code
        elif reason := self._stage.reason_to_skip():
            self._log(f"pruned. {reason}")
            code = 0
        else:
            code = self._run_tasks(srun, wrapper, python)
        if code == 0:
            self._save_state("finished")
        else:
            self._requeue_or_end(code)
        return code

    def _run_tasks(self, srun: Sequence[str], wrapper: Sequence[str], python: str) -> int:
        task = [python, "-P", "-m", "cluster.slurm.task", str(self._attempt_folder), *self._stage.arguments]
        with subprocess.Popen([*srun, *wrapper, *task], env=self._task_environment()) as step:
            while step.poll() is None:
                if (self._attempt_folder / SIGNAL_FILE).exists():
                    self._handle_signal(step, is_wrapped=bool(wrapper))
                self._end_if_cancelled_and_overdue()
                time.sleep(_POLL_SECONDS)
        return 0 if step.returncode == 0 else self._exit_code_of_tasks(step.returncode)

    def _task_environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        job_cpus = int(environment.get("SLURM_CPUS_ON_NODE", 1)) * int(environment.get("SLURM_JOB_NUM_NODES", 1))
        threads = environment.get("SLURM_CPUS_PER_TASK") or str(max(job_cpus // _task_count(), 1))
        environment.setdefault("OMP_NUM_THREADS", threads)
        environment |= {"PYTHONUNBUFFERED": "1", WORKING_FOLDER_VARIABLE: os.getcwd()}
        if _task_count() > 1 and "MASTER_ADDR" not in environment:
            environment["MASTER_ADDR"] = node_address(0)
        if self._stage.kind == "ray" and _task_count() > 1:
            environment[SECOND_NODE_VARIABLE] = node_address(1)
            # srun hands its environment to the tasks directly, so the token reaches no file or command line.
            environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        return environment

    def _handle_signal(self, step: subprocess.Popen[bytes], *, is_wrapped: bool) -> None:
        """Ask the tasks to save and stop. If Slurm is already ending the job, decide at once what follows."""
        (self._attempt_folder / SIGNAL_FILE).unlink()
        if self._stop_requested_at is None:
            self._stop_requested_at = time.monotonic()
            touch_marker(self._attempt_folder / STOPPING_FILE)
            # Slurm signals every process of a task, and a wrapper that does not catch the signal would die.
            if not is_wrapped:
                step.send_signal(signal.SIGUSR1)
        # Once Slurm is ending the job, this process may be killed before the tasks have ended.
        if not self._is_decided and self._ask_slurm() not in ("running", "preempted", None):
            self._requeue_or_end(StoppedError.exit_code)

    def _end_if_cancelled_and_overdue(self) -> None:
        """End a cancelled job whose tasks have not stopped in the time that they get for saving."""
        if self._stop_requested_at is None or self._is_decided:
            return
        if time.monotonic() - self._stop_requested_at > _SAVING_SECONDS and self._is_cancelled():
            self._requeue_or_end(StoppedError.exit_code)

    def _exit_code_of_tasks(self, srun_code: int) -> int:
        """Return one exit code for tasks of which some have not succeeded: bad input, stopped, or failed."""
        codes = list(read_exit_codes(self._attempt_folder).values())
        # Tasks that cannot see the attempt's folder leave no code. In a later attempt, that is the fault of one node.
        if not codes and self._restart_count == 0:
            return srun_code if srun_code == GapsumError.exit_code else JobFailedError.exit_code
        if GapsumError.exit_code in codes:
            return GapsumError.exit_code
        if len(codes) == _task_count() and set(codes) <= {0, StoppedError.exit_code}:
            return max(codes)
        return JobFailedError.exit_code

    def _requeue_or_end(self, code: int) -> None:
        """Decide what follows an attempt that has not finished, and act on that. Only the first call does anything."""
        if self._is_decided:
            return
        self._is_decided = True
        state, message = self._decide(code)
        self._log(message)
        if state == "waiting":
            self._requeue()
            return
        self._save_state(state)
        if state == "cancelled":
            with contextlib.suppress(GapsumError):
                run_tool("scancel", "--quiet", self._job_id)

    def _decide(self, code: int) -> tuple[State, str]:
        """Return the job's new state and a line for its log. The state "waiting" means that it is to be requeued."""
        condition = "cancelled" if self._is_cancelled() else self._ask_slurm_patiently()
        if condition == "cancelled":
            return "cancelled", "cancelled. The same submission continues it."
        if condition is None:
            return "failed", "not requeued, since Slurm does not answer. The same submission continues it."

        stopped_by: StopReason | None = None
        cause = f"exit code {code}"
        if condition == "requeued":
            stopped_by, cause = "preemption", "requeued from outside"
        elif condition in ("preempted", "evicted"):
            stopped_by, cause = "preemption", "preempted"
        elif condition == "timed out" or code == StoppedError.exit_code or self._stop_requested_at is not None:
            # Slurm warns of the time limit by a signal, which cannot be told from any other.
            stopped_by = "time limit" if condition == "timed out" else "signal"
            if code != GapsumError.exit_code:
                cause = "the time limit or a signal"
        attempt = FailedAttempt(
            exit_code=code,
            cause=cause,
            stopped_by=stopped_by,
            is_first_attempt=self._restart_count == 0,
            saved_before=self._saved_before,
        )
        return decide_restart(self._stage, attempt, self._record, self._max_restarts)

    def _requeue(self) -> None:
        """Have Slurm queue the job again, unless it has done so already or the job has been cancelled meanwhile."""
        if not self._save_state("waiting"):
            self._log("not requeued after all, since its restarts cannot be counted.")
            return
        problem = "Slurm does not answer"
        for wait in _RETRY_WAITS:
            time.sleep(wait)
            condition = self._ask_slurm()
            if condition is None:
                continue
            if condition == "requeued":
                return
            if condition == "cancelled":  # `scontrol requeue` would bring a cancelled job back too.
                self._save_state("cancelled")
                return
            try:
                run_tool("scontrol", "requeue", self._job_id)
                return
            except GapsumError as error:
                problem = str(error)
                if "disabled" in problem or "permission" in problem.lower():  # Another try would not help.
                    break
        self._log(f"not requeued after all ({problem}). The same submission continues it.")
        self._save_state("failed")

    def _ask_slurm(self) -> JobCondition | None:
        """Return what Slurm is doing with the job, or None if it does not answer."""
        try:
            return job_condition(self._job_id, self._restart_count)
        except GapsumError:
            return None

    def _ask_slurm_patiently(self) -> JobCondition | None:
        """Call `_ask_slurm` until it gets an answer, for about two minutes."""
        for wait in _RETRY_WAITS:
            time.sleep(wait)
            if condition := self._ask_slurm():
                return condition
        return None

    def _is_cancelled(self) -> bool:
        return CANCELLED_FILE in os.listdir(self._job_folder)  # On NFS, a listing is fresher than a failed look-up.

    def _save_state(self, state: State) -> bool:
        """Write the job's record with this state, and return whether that succeeded."""
        self._record.state = state
        try:
            self._record.save(self._job_folder)
        except (GapsumError, OSError) as error:
            self._log(str(error))
            return False
        return True

    def _log(self, message: str) -> None:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            say(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] Job {self._job_id}: {message}")


def _job_id() -> str:
    """Return an id that names only this job.

    The SLURM_JOB_ID of an array's last task is the array's own id, by which Slurm would requeue or cancel every task.
    """
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _task_count() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) * int(os.environ.get("SLURM_NTASKS_PER_NODE", 1))


def main(arguments: Sequence[str]) -> int:
    """Run one attempt of the job that the arguments describe, and return its exit code."""
    parser = argparse.ArgumentParser(usage=_USAGE)
    parser.add_argument("--notes", dest="attempt_folder", type=Path, required=True)
    parser.add_argument("--max-restarts", type=int, required=True)
    parser.add_argument("--wrapper", type=shlex.split, default=[])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("srun", nargs=argparse.REMAINDER)
    separator = arguments.index("--")
    options = parser.parse_args(arguments[:separator])
    # The script traps these too, but a signal may be sent to all of the job's processes.
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *_: touch_marker(options.attempt_folder / SIGNAL_FILE))
    try:
        stage = Stage.of(arguments[separator + 1 :])
        supervisor = JobSupervisor(options.attempt_folder, options.max_restarts, stage)
        return supervisor.run(options.srun, options.wrapper, options.python)
    except (GapsumError, OSError) as error:
        say(f"gapsum: {error}")
        return error.exit_code if isinstance(error, GapsumError) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
