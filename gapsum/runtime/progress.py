"""Prints messages and progress on standard error, and copies them to the job's log."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import IO, Any, Self

from gapsum.runtime.credentials import redact
from gapsum.runtime.pulse import PULSE

_LOG_INTERVAL_SECONDS = 10.0

# The files that get a copy of every message.
_open_logs: list[IO[str]] = []
# The messages that `say_once` has printed.
_said_once: set[str] = set()


def say(message: str) -> None:
    """Print a message on standard error and in the job's log, without the credentials of any URL in it."""
    try:
        print(redact(message), file=sys.stderr, flush=True)
    except OSError:  # A closed pipe or terminal is no reason to end a job.
        _discard_output()
    _write_to_logs(message)


def say_once(message: str) -> None:
    """Print a message unless it is empty or has been printed before. This suits what holds for many files or runs."""
    if message and message not in _said_once:
        _said_once.add(message)
        say(message)


def reset_say_once() -> None:
    """Let `say_once` print every message again, as each new command in the same process must."""
    _said_once.clear()


def _discard_output() -> None:
    """Send standard error to the null device, once it can no longer be written to.

    If standard output goes to the same place and the job keeps a log, that is discarded too: such a job has its results
    in a folder.
    """
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        if _open_logs and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _write_to_logs(message: str) -> None:
    for log in _open_logs:
        with contextlib.suppress(OSError):  # A log is no reason to end a job.
            print(redact(message), file=log, flush=True)


@contextlib.contextmanager
def copy_messages_to(log: IO[str]) -> Iterator[None]:
    """Also write the block's messages, and the error that ends it, to `log`, which is then closed."""
    _open_logs.append(log)
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            print(redact(f"gapsum: {error}"), file=log)
        raise
    finally:
        _open_logs.remove(log)
        with contextlib.suppress(OSError):
            log.close()


def warn(message: str) -> None:
    """Print a warning."""
    say(f"Warning: {message}")


def format_duration(seconds: float) -> str:
    """Return a length of time in the unit that suits it, such as "12 min"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


class Progress:
    """Shows how far some work has come: as a bar on a terminal, and elsewhere as a line every ten seconds.

    Use it as a context manager. `done` is work that was finished earlier, and does not count toward the speed.
    """

    def __init__(self, title: str, total: float | None, unit: str, *, done: float = 0, shown: bool = True) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._shown = shown
        self._done_at_start = done
        self._done = done
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (
                progress.TextColumn(self._title, markup=False),
                progress.BarColumn(bar_width=20),
                progress.TextColumn("{task.description}", markup=False),
            )
            self._bar = progress.Progress(*columns, console=Console(file=sys.stderr), redirect_stdout=False)
            self._task = self._bar.add_task("", total=self._total, completed=self._done)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                self._bar.stop()

    def advance(self, amount: float = 1, note: str = "") -> None:
        """Add `amount` to the work that is done."""
        self.update(self._done + amount, note)

    def update(self, done: float, note: str = "") -> None:
        """Set how much work is done in all, and show `note` after the figures."""
        PULSE.beat()
        self._done = done
        if self._bar is not None:
            self._bar.update(self._task, completed=done, description=self._status(note))
        if self._shown and time.monotonic() - self._last_line_time >= _LOG_INTERVAL_SECONDS:
            self._last_line_time = time.monotonic()
            line = f"{self._title}: {self._status(note)}"
            if self._bar is None:
                say(line)
            else:
                _write_to_logs(line)

    def _status(self, note: str) -> str:
        """Return a text such as "120/500 steps, 2.50/s, 3 min left"."""
        newly_done = self._done - self._done_at_start
        speed = newly_done / max(time.monotonic() - self._start_time, 1e-9)
        count = f"{self._done:,.0f}"
        if self._total:
            count += f"/{self._total:,.0f}"
        parts = [f"{count} {self._unit}", f"{speed:,.0f}/s" if speed >= 100 else f"{speed:.2f}/s"]
        # One item says little about the speed, since the first of a batch arrives only when the whole batch is done.
        if self._total and newly_done > 1:
            seconds_left = max(self._total - self._done, 0) / speed
            parts.append(f"{format_duration(seconds_left)} left")
        if note:
            parts.append(note)
        return ", ".join(parts)
