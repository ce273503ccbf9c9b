"""Messages and progress, all on standard error: a bar on a terminal, plain lines in a log."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import IO, Any, Self

from gapsum.runtime.credentials import redacted
from gapsum.runtime.pulse import PULSE

_LOG_INTERVAL_SECONDS = 10.0


_logs: list[IO[str]] = []
_said: set[str] = set()


def say(message: str) -> None:
    """Print a message on standard error and in the job's log, without the credentials of any URL in it."""
    try:
        print(redacted(message), file=sys.stderr, flush=True)
    except OSError:  # A closed pipe or terminal is no reason to end a job.
        _silence()
    _log(message)


def say_once(message: str) -> None:
    """For what holds for many files or runs. An empty message is not said."""
    if message and message not in _said:
        _said.add(message)
        say(message)


def forget_said() -> None:
    _said.clear()


def _silence() -> None:
    """A job that keeps a log has its results in a folder, so it can do without standard output too."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        if _logs and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _log(message: str) -> None:
    for log in _logs:
        with contextlib.suppress(OSError):  # A log is no reason to end a job.
            print(redacted(message), file=log, flush=True)


@contextlib.contextmanager
def copying_to(log: IO[str]) -> Iterator[None]:
    """Also write the block's messages, and the error that ends it, to `log`, which is then closed."""
    _logs.append(log)
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            print(redacted(f"gapsum: {error}"), file=log)
        raise
    finally:
        _logs.remove(log)
        with contextlib.suppress(OSError):
            log.close()


def warn(message: str) -> None:
    say(f"Warning: {message}")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


class Progress:
    """Use as a context manager. `done` is work finished earlier, which does not count toward the rate."""

    def __init__(self, title: str, total: float | None, unit: str, *, done: float = 0, shown: bool = True) -> None:
        self._title, self._total, self._unit, self._shown = title, total, unit, shown
        self._first = self._done = done
        self._started = self._logged = time.monotonic()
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
        self.update(self._done + amount, note)

    def update(self, done: float, note: str = "") -> None:
        PULSE.beat()
        self._done = done
        if self._bar is not None:
            self._bar.update(self._task, completed=done, description=self._status(note))
        if self._shown and time.monotonic() - self._logged >= _LOG_INTERVAL_SECONDS:
            self._logged = time.monotonic()
            (say if self._bar is None else _log)(f"{self._title}: {self._status(note)}")

    def _status(self, note: str) -> str:
        rate = (self._done - self._first) / max(time.monotonic() - self._started, 1e-9)
        count = f"{self._done:,.0f}" + (f"/{self._total:,.0f}" if self._total else "")
        parts = [f"{count} {self._unit}", f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.2f}/s"]
        if self._total and self._done - self._first > 1:  # The first of a batch comes when all of it is made.
            parts.append(f"{duration(max(self._total - self._done, 0) / rate)} left")
        return ", ".join([*parts, note] if note else parts)
