"""Ends a rank whose job has stopped making progress, and says which rank is the cause. Needs no torch.

A frozen rank can say nothing, and the others hang in an exchange with it. So each rank that has waited for half the
limit leaves its stacks in the run's folder, and the ranks that have left none at the limit are the frozen ones.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from gapsum.io import storage
from gapsum.io.folder import stacks_folder
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import duration, say
from gapsum.runtime.pulse import PULSE

# Starting, compiling, saving, validating and testing may take this many times --stall-minutes.
_UNSTEADY_FACTOR = 8
# And anything may take this many times a recent step.
_STEP_FACTOR = 10
_TICK_SECONDS, _REPORT_SECONDS, _HEAD_START_SECONDS = 1.0, 20.0, 3.0


@contextlib.contextmanager
def watching(run: str, minutes: float, rank: int, hosts: Sequence[str]) -> Iterator[None]:
    """`hosts` has each rank's node."""
    ended = threading.Event()
    if minutes:
        watchdog = _Watchdog(stacks_folder(run), minutes * 60, rank, hosts)
        threading.Thread(target=watchdog.watch, args=(ended,), daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class _Watchdog:
    def __init__(self, folder: str, seconds: float, rank: int, hosts: Sequence[str]) -> None:
        self._folder, self._seconds, self._rank, self._hosts = folder, seconds, rank, hosts

    def watch(self, ended: threading.Event) -> None:
        tick = min(_TICK_SECONDS, self._seconds / 20)
        beats, idle, has_told = PULSE.beats, 0.0, False
        while not ended.wait(tick):
            if PULSE.beats != beats:
                if has_told:
                    _briefly(lambda: storage.remove(self._path(self._rank)))
                beats, idle, has_told = PULSE.beats, 0.0, False
            # Ticks are counted, and not the clock, which also runs while the whole job is suspended.
            idle += tick
            limit = self._seconds * (1 if PULSE.is_steady else _UNSTEADY_FACTOR)
            limit = max(limit, _STEP_FACTOR * min(PULSE.recent_steps.copy(), default=0))
            if idle > limit / 2 and not has_told:
                has_told = True
                _briefly(lambda: storage.write_bytes(self._path(self._rank), _stacks().encode()))
            if idle > limit:
                _briefly(lambda: self._report(idle))  # noqa: B023
                os._exit(JobFailedError.exit_code)

    def _path(self, rank: int) -> str:
        return storage.join(self._folder, f"rank-{rank}.txt")

    def _report(self, idle: float) -> None:
        names = set(storage.list_names(self._folder))
        silent = [rank for rank in range(len(self._hosts)) if f"rank-{rank}.txt" not in names and rank != self._rank]
        if self._rank != next(rank for rank in range(len(self._hosts)) if rank not in silent):
            time.sleep(_HEAD_START_SECONDS)  # Launchers end all ranks when one ends, and another is about to tell.
        else:
            say(f"The stacks of rank {self._rank}:\n{_stacks()}")
        if silent:
            cause = f"No answer from {self._named(silent)}."
        else:
            cause = f"Every rank answers; {self._named(self._odd_ones())} may be the cause."
        say(
            f"gapsum: No progress for {duration(idle)}. {cause} The ranks' stacks are in {self._folder}. "
            "The same command continues from the last checkpoint; --stall-minutes sets the limit."
        )

    def _odd_ones(self) -> list[int]:
        """The smallest group of ranks that wait in one place."""
        places: dict[bytes, list[int]] = {}
        for rank in range(len(self._hosts)):
            stacks = storage.read_bytes(self._path(rank))
            places.setdefault(stacks.partition(b"\n\n")[0], []).append(rank)
        return places[min(places, key=lambda stack: (len(places[stack]), _in_exchange(stack)))]

    def _named(self, ranks: Sequence[int]) -> str:
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return ", ".join(f"rank {rank} on {self._hosts[rank]}" for rank in ranks[:8]) + more


def _in_exchange(stack: bytes) -> bool:
    return b"/distributed/" in b"".join(stack.splitlines()[-2:])


def _stacks() -> str:
    """The main thread's first."""
    frames = sys._current_frames()
    threads = (thread for thread in threading.enumerate() if thread.ident in frames)
    return "\n".join(f"{it.name}\n{''.join(traceback.format_stack(frames[it.ident or 0]))}" for it in threads)


def _briefly(action: Callable[[], object]) -> None:
    """What hangs may be the file system."""

    def attempt() -> None:
        with contextlib.suppress(GapsumError, OSError):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_REPORT_SECONDS)
