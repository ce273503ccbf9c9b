"""Runs as one of srun's tasks. It runs a gapsum command line, stops cleanly at any moment, and records how it ended.

Running jobs start this module by its name, as `python -m cluster.slurm.task ATTEMPT_FOLDER ARGUMENTS`.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from cluster.jobs.stage import Stage
from cluster.slurm.ray_cluster import join_ray, task_cpus
from cluster.slurm.record import STOPPING_FILE, WORKING_FOLDER_VARIABLE, read_exit_codes, record_exit_code
from gapsum import cli
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.progress import say

# A task that has failed waits so long for the others to end.
_GRACE_SECONDS = 10
_POLL_SECONDS = 1


class SrunTask:
    """Runs the command in one of srun's tasks."""

    def __init__(self, attempt_folder: Path) -> None:
        self._attempt_folder = attempt_folder
        self._task_number = int(os.environ["SLURM_PROCID"])
        self._task_count = int(os.environ["SLURM_STEP_NUM_TASKS"])
        self._cleanup = contextlib.ExitStack()

    def run(self, arguments: Sequence[str]) -> int:
        """Run the command line, and record and return its exit code."""
        signal.signal(signal.SIGTERM, self._exit_as_stopped)  # A command with work to save sets its own handler.
        _forward_stop_requests(self._attempt_folder)
        if (self._attempt_folder / STOPPING_FILE).exists():  # srun passes a signal only to the tasks that have begun.
            self._exit_as_stopped()
        try:
            code = self._run_stage(Stage.of(arguments))
        except GapsumError as error:
            print(f"gapsum: {error}", file=sys.stderr)
            code = error.exit_code
        except Exception:
            say(traceback.format_exc())
            code = 1
        self._clean_up_and_record(code)
        if code != 0:
            self._wait_for_other_tasks()
        return code

    def _run_stage(self, stage: Stage) -> int:
        """Run the command. If it uses Ray on several nodes, all tasks form a Ray cluster and the first runs it."""
        extra_flags = []
        if stage.kind == "ray" and self._task_count > 1:
            address = join_ray(
                self._attempt_folder, self._task_number, self._task_count, self._cleanup, stage.uses_gpus
            )
            if self._task_number != 0:
                self._wait_for_first_task()
                return 0
            extra_flags = [f"--ray-address={address}"]
        elif stage.kind == "ray" and not (stage.uses_gpus or stage.settings.workers or stage.settings.ray_address):
            extra_flags = [f"--workers={task_cpus()}"]  # Not every site confines a job to its CPUs.
        end_of_flags = stage.arguments.index("--") if "--" in stage.arguments else len(stage.arguments)
        return cli.main([*stage.arguments[:end_of_flags], *extra_flags, *stage.arguments[end_of_flags:]])

    def _exit_as_stopped(self, *_: object) -> None:
        """End the process at once. An exception could be swallowed by the import that it interrupts."""
        self._clean_up_and_record(StoppedError.exit_code)
        os._exit(StoppedError.exit_code)

    def _clean_up_and_record(self, code: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._cleanup.close()
        record_exit_code(self._attempt_folder, self._task_number, code)

    def _wait_for_first_task(self) -> None:
        while 0 not in read_exit_codes(self._attempt_folder):
            time.sleep(_POLL_SECONDS)

    def _wait_for_other_tasks(self) -> None:
        """Give the others time to print the cause and to release the folder. At the first bad exit, srun ends them."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(read_exit_codes(self._attempt_folder)) < self._task_count and time.monotonic() < deadline:
            time.sleep(0.5)


def _forward_stop_requests(attempt_folder: Path) -> None:
    """Start a thread that sends the main thread a SIGTERM when the job asks its tasks to stop.

    The request is a USR1, or for a task in a wrapper only the file `stopping`. Slurm sends the signal to the task's
    children too, which would die of it. So it is blocked here, and they inherit the block.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    main_thread = threading.get_ident()

    def listen() -> None:
        while signal.SIGUSR1 not in signal.sigpending():
            with contextlib.suppress(OSError):
                if STOPPING_FILE in os.listdir(attempt_folder):  # On NFS, a listing is fresher than a failed look-up.
                    break
            time.sleep(_POLL_SECONDS)
        signal.pthread_kill(main_thread, signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()


def _enter_working_folder(attempt_folder: Path) -> None:
    """Change to the job's working folder, and raise if a container has cut the task off from the job.

    In a container that lacks the job's folders, the work would be written to the container and be lost with it.
    """
    if "SLURM_PROCID" not in os.environ:
        raise GapsumError("The task has lost Slurm's variables. Use a --wrapper without --cleanenv or --containall.")
    working_folder = os.environ.get(WORKING_FOLDER_VARIABLE, os.curdir)
    for folder in (working_folder, attempt_folder):
        if not os.path.isdir(folder):
            raise GapsumError(
                f"The task cannot see {folder}. Every node must share it, and a container must mount it under the "
                "same path: see --bind for Apptainer, and --container-mounts for pyxis."
            )
    os.chdir(working_folder)


def main(attempt_folder: Path, arguments: Sequence[str]) -> int:
    """Run the task, and return its exit code."""
    try:
        _enter_working_folder(attempt_folder)
    except GapsumError as error:
        print(f"gapsum: {error}", file=sys.stderr)
        return error.exit_code
    return SrunTask(attempt_folder).run(arguments)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
