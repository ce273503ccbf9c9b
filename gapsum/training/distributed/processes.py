"""Runs the processes of one job on this machine, for `start_ranks` and for each node of a Ray job. Needs no torch."""

import math
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

# Once one process has failed, the others get so long to print the cause.
GRACE_SECONDS = 5.0


class RankProcesses:
    """Holds processes that fail together. Leaving its `with` block kills those that still run."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._deadline = math.inf

    def start(self, module: str, arguments: Sequence[str], environment: Mapping[str, str], **options: Any) -> None:
        """Start `python -m MODULE ARGUMENTS`, with the working folder off its `sys.path`. `options` go to `Popen`."""
        command = [sys.executable, "-P", "-m", module, *arguments]
        self._processes.append(subprocess.Popen(command, env=environment, **options))

    def send_signal(self, number: int) -> None:
        """Send a signal to every process that still runs."""
        for process in self._processes:
            process.send_signal(number)

    def give_up_in(self, seconds: float) -> None:
        """Have `should_wait` return false after so many seconds at the latest."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def should_wait(self) -> bool:
        """Return whether some process still runs, and has time left. A failure leaves the others `GRACE_SECONDS`."""
        codes = self.exit_codes()
        if any(codes):
            self.give_up_in(GRACE_SECONDS)
        return None in codes and time.monotonic() < self._deadline

    def exit_codes(self) -> list[int | None]:
        """Return each process's exit code, minus the signal that ended it, or None if it still runs."""
        return [process.poll() for process in self._processes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
