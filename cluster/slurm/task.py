"""One of srun's tasks: a gapsum command line that stops cleanly at any moment, and writes down how it ended."""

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
from cluster.slurm.record import STOPPING, WORKING_FOLDER, exit_codes, note_exit
from gapsum import cli
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.progress import say

_SECONDS_FOR_THE_OTHERS = 10
_POLL_SECONDS = 1


class Task:
    def __init__(self, notes: Path) -> None:
        self._notes = notes
        self._number, self._count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
        self._cleanup = contextlib.ExitStack()

    def run(self, arguments: Sequence[str]) -> int:
        signal.signal(signal.SIGTERM, self._stop)  # A command that has work to save puts its own in front.
        _turn_requests_into_term(self._notes)
        if (self._notes / STOPPING).exists():  # srun passes a signal only to the tasks that have begun.
            self._stop()
        try:
            code = self._work(Stage.of(arguments))
        except GapsumError as error:
            print(f"gapsum: {error}", file=sys.stderr)
            code = error.exit_code
        except Exception:
            say(traceback.format_exc())
            code = 1
        self._end(code)
        return code

    def _work(self, stage: Stage) -> int:
        flags = []
        if stage.kind == "ray" and self._count > 1:
            address = join_ray(self._notes, self._number, self._count, self._cleanup, stage.uses_gpus)
            if self._number:
                while 0 not in exit_codes(self._notes):
                    time.sleep(1)
                return 0
            flags = [f"--ray-address={address}"]
        elif stage.kind == "ray" and not (stage.uses_gpus or stage.parsed[1].workers or stage.parsed[1].ray_address):
            flags = [f"--workers={task_cpus()}"]  # Not every site confines a job to its CPUs.
        end = stage.arguments.index("--") if "--" in stage.arguments else len(stage.arguments)
        return cli.main([*stage.arguments[:end], *flags, *stage.arguments[end:]])

    def _stop(self, *_: object) -> None:
        """An exception could be swallowed by the import that it interrupts."""
        self._end(StoppedError.exit_code, wait=False)
        os._exit(StoppedError.exit_code)

    def _end(self, code: int, *, wait: bool = True) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._cleanup.close()
        note_exit(self._notes, self._number, code)
        # At the first bad exit srun ends the others, which may still be printing the cause or leaving the folder.
        deadline = time.monotonic() + _SECONDS_FOR_THE_OTHERS
        while code and wait and len(exit_codes(self._notes)) < self._count and time.monotonic() < deadline:
            time.sleep(0.5)


def _turn_requests_into_term(notes: Path) -> None:
    """A request to stop is a USR1, or for a task in a wrapper the note alone.

    Slurm sends the signal to the task's children too, which would die of it. They inherit that it is blocked.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    main_thread = threading.get_ident()

    def listen() -> None:
        while signal.SIGUSR1 not in signal.sigpending():
            with contextlib.suppress(OSError):
                if STOPPING in os.listdir(notes):  # NFS may remember that one name was absent.
                    break
            time.sleep(_POLL_SECONDS)
        signal.pthread_kill(main_thread, signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()


def _enter_job(notes: Path) -> None:
    """In a container that lacks the job's folders, the work would be written to the container, and lost with it."""
    if "SLURM_PROCID" not in os.environ:
        raise GapsumError("The task has lost Slurm's variables. Use a --wrapper without --cleanenv or --containall.")
    working_folder = os.environ.get(WORKING_FOLDER, os.curdir)
    for folder in (working_folder, notes):
        if not os.path.isdir(folder):
            raise GapsumError(
                f"The task cannot see {folder}. Every node must share it, and a container must mount it under the "
                "same path: see --bind for Apptainer, and --container-mounts for pyxis."
            )
    os.chdir(working_folder)


def main(notes: Path, arguments: Sequence[str]) -> int:
    try:
        _enter_job(notes)
    except GapsumError as error:
        print(f"gapsum: {error}", file=sys.stderr)
        return error.exit_code
    return Task(notes).run(arguments)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
