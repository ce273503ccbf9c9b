"""Handles the signals that ask a job to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from gapsum.runtime.errors import StoppedError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# One Ctrl-C reaches a rank twice, from the terminal and from the launcher. Interrupts this close together count as one.
_SAME_INTERRUPT_SECONDS = 0.5


def raise_stopped(*_: object) -> NoReturn:
    """Raise `StoppedError`. This is the signal handler for work that has nothing to save first."""
    raise StoppedError("Stopped. The same command continues the work.")


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with the number of each stop signal during the block. A second Ctrl-C interrupts at once."""
    first_interrupt = float("inf")

    def handler(number: int, _: FrameType | None) -> None:
        nonlocal first_interrupt
        if number == signal.SIGINT:
            if time.monotonic() - first_interrupt > _SAME_INTERRUPT_SECONDS:
                raise KeyboardInterrupt
            first_interrupt = min(first_interrupt, time.monotonic())
        handle(number)

    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup, a closed terminal must not stop the job.
        numbers.remove(signal.SIGHUP)
    with handling_signals(handler, *numbers):
        yield


@contextlib.contextmanager
def handling_signals(handler: Callable[..., object] | signal.Handlers, *numbers: signal.Signals) -> Iterator[None]:
    """Install a signal handler for the block. Outside the main thread this does nothing, since Python forbids it."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            # None stands for a handler that was not installed from Python, and cannot be restored.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
