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
from cluster.slurm.record import STOPPING, exit_codes, note_exit
from gapsum import cli
from gapsum.runtime.errors import GapsumError, StoppedError

_SECONDS_FOR_THE_OTHERS = 10


class Task:
    def __init__(self, notes: Path) -> None:
        self._notes = notes
        self._number, self._count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
        self._cleanup = contextlib.ExitStack()

    def run(self, arguments: Sequence[str]) -> int:
        signal.signal(signal.SIGTERM, self._stop)  # A command that has work to save puts its own in front.
        _treat_usr1_as_term()
        if (self._notes / STOPPING).exists():  # srun passes a signal only to the tasks that have begun.
            self._stop()
        try:
            code = self._work(Stage.of(arguments))
        except GapsumError as error:
            print(f"gapsum: {error}", file=sys.stderr)
            code = error.exit_code
        except Exception:
            traceback.print_exc()
            code = 1
        self._end(code)
        return code

    def _work(self, stage: Stage) -> int:
        flags = []
        if stage.kind == "ray" and self._count > 1:
            address = join_ray(self._notes, self._number, self._count, self._cleanup)
            if self._number:
                while 0 not in exit_codes(self._notes):
                    time.sleep(1)
                return 0
            flags = [f"--ray-address={address}"]
        elif stage.kind == "ray" and not (stage.parsed[1].workers or stage.parsed[1].ray_address):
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


def _treat_usr1_as_term() -> None:
    """Slurm sends it to the task's children too, which would die of it. They inherit that it is blocked."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    main_thread = threading.get_ident()

    def listen() -> None:
        signal.sigwait([signal.SIGUSR1])
        signal.pthread_kill(main_thread, signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()


if __name__ == "__main__":
    sys.exit(Task(Path(sys.argv[1])).run(sys.argv[2:]))
