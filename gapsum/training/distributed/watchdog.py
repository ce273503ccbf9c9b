"""Ends a rank whose job has stopped making progress, and says which rank is the cause. Needs no torch.

A frozen rank can say nothing, and the others hang in a collective with it. So each rank that has waited for half the
limit writes its stacks into the run's folder, and the ranks that have written none at the limit are the frozen ones.
"""

import collections
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from gapsum.io import storage
from gapsum.io.folder import stacks_folder
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import format_duration, say
from gapsum.runtime.pulse import PULSE

# Starting, compiling, saving, validating and testing may take this many times --stall-minutes.
_UNSTEADY_FACTOR = 8
# Anything may take this many times as long as a recent step.
_STEP_FACTOR = 10
_TICK_SECONDS = 1.0
# The watchdog waits this long for the file system, which may be what hangs.
_FILE_TIMEOUT_SECONDS = 20.0
# One rank reports in full. The others wait this long for it, because a launcher ends all ranks when one ends.
_HEAD_START_SECONDS = 3.0
_MAX_NAMED_RANKS = 8


@contextlib.contextmanager
def watching_for_stalls(run_folder: str, minutes: float, rank: int, hosts: Sequence[str]) -> Iterator[None]:
    """End this process if `PULSE` does not beat for so many minutes; 0 never does. `hosts` has each rank's node."""
    job_has_ended = threading.Event()
    if minutes:
        watchdog = _Watchdog(stacks_folder(run_folder), minutes * 60, rank, hosts)
        threading.Thread(target=watchdog.watch, args=(job_has_ended,), daemon=True).start()
    try:
        yield
    finally:
        job_has_ended.set()


class _Watchdog:
    """Watches one rank, from a thread of its own."""

    def __init__(self, folder: str, stall_seconds: float, rank: int, hosts: Sequence[str]) -> None:
        self._folder = folder
        self._stall_seconds = stall_seconds
        self._rank = rank
        self._hosts = hosts

    def watch(self, job_has_ended: threading.Event) -> None:
        """Write this rank's stacks after half the limit without progress, and end the process at the limit."""
        tick_seconds = min(_TICK_SECONDS, self._stall_seconds / 20)
        own_stacks_path = self._stacks_path(self._rank)
        seen_beats, idle_seconds, has_written_stacks = PULSE.beats, 0.0, False
        while not job_has_ended.wait(tick_seconds):
            if PULSE.beats != seen_beats:
                if has_written_stacks:
                    _try_with_timeout(lambda: storage.remove(own_stacks_path))
                seen_beats, idle_seconds, has_written_stacks = PULSE.beats, 0.0, False
            # Count ticks and not the clock, because the clock also runs while the whole job is suspended.
            idle_seconds += tick_seconds
            limit_seconds = self._limit_seconds()
            if idle_seconds > limit_seconds / 2 and not has_written_stacks:
                has_written_stacks = True
                _try_with_timeout(lambda: storage.write_bytes(own_stacks_path, _format_stacks().encode()))
            if idle_seconds > limit_seconds:
                _try_with_timeout(functools.partial(self._report_stall, idle_seconds))
                os._exit(JobFailedError.exit_code)

    def _limit_seconds(self) -> float:
        """Return how long the work that is under way may go without a sign of progress."""
        limit = self._stall_seconds if PULSE.is_steady else self._stall_seconds * _UNSTEADY_FACTOR
        recent_step_seconds = min(PULSE.recent_steps.copy(), default=0)
        return max(limit, _STEP_FACTOR * recent_step_seconds)

    def _stacks_path(self, rank: int) -> str:
        return storage.join(self._folder, _stacks_name(rank))

    def _report_stall(self, idle_seconds: float) -> None:
        """Print which ranks are the likely cause. The lowest rank that answers also prints its stacks."""
        ranks = range(len(self._hosts))
        file_names = set(storage.list_names(self._folder))
        silent_ranks = [rank for rank in ranks if rank != self._rank and _stacks_name(rank) not in file_names]
        first_answering_rank = next(rank for rank in ranks if rank not in silent_ranks)
        if self._rank == first_answering_rank:
            say(f"The stacks of rank {self._rank}:\n{_format_stacks()}")
        else:
            time.sleep(_HEAD_START_SECONDS)

        if silent_ranks:
            cause = f"No answer from {self._describe_ranks(silent_ranks)}."
        else:
            cause = f"Every rank answers; {self._describe_ranks(self._suspect_ranks())} may be the cause."
        say(
            f"gapsum: No progress for {format_duration(idle_seconds)}. {cause} The ranks' stacks are in "
            f"{self._folder}. The same command continues from the last checkpoint; --stall-minutes sets the limit."
        )

    def _suspect_ranks(self) -> list[int]:
        """Return the smallest group of ranks that wait in one place. On a tie, prefer one outside a collective."""
        ranks_by_stack = collections.defaultdict(list)
        for rank in range(len(self._hosts)):
            main_thread_stack, _, _ = storage.read_bytes(self._stacks_path(rank)).partition(b"\n\n")
            ranks_by_stack[main_thread_stack].append(rank)
        rarest_stack = min(ranks_by_stack, key=lambda stack: (len(ranks_by_stack[stack]), _is_in_collective(stack)))
        return ranks_by_stack[rarest_stack]

    def _describe_ranks(self, ranks: Sequence[int]) -> str:
        """Name the first few of these ranks, with their hosts."""
        text = ", ".join(f"rank {rank} on {self._hosts[rank]}" for rank in ranks[:_MAX_NAMED_RANKS])
        if len(ranks) > _MAX_NAMED_RANKS:
            text += f" and {len(ranks) - _MAX_NAMED_RANKS} more"
        return text


def _stacks_name(rank: int) -> str:
    return f"rank-{rank}.txt"


def _is_in_collective(stack: bytes) -> bool:
    """Return whether a stack's innermost frame is in a `distributed` package: torch's, or this one."""
    innermost_frame = b"".join(stack.splitlines()[-2:])
    return b"/distributed/" in innermost_frame


def _format_stacks() -> str:
    """Return the stacks of all threads, with empty lines between them. The main thread's comes first."""
    frames = sys._current_frames()
    stacks = []
    for thread in threading.enumerate():
        if thread.ident in frames:
            stack = "".join(traceback.format_stack(frames[thread.ident]))
            stacks.append(f"{thread.name}\n{stack}")
    return "\n".join(stacks)


def _try_with_timeout(action: Callable[[], object]) -> None:
    """Run an action on files in another thread, ignore its failure, and stop waiting for it if it hangs."""

    def attempt() -> None:
        with contextlib.suppress(GapsumError, OSError):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_FILE_TIMEOUT_SECONDS)
