"""Signals that ask a job to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with each such signal. A second Ctrl-C interrupts at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    first_interrupt = float("inf")

    def handler(number: int, _: FrameType | None) -> None:
        nonlocal first_interrupt
        if number == signal.SIGINT:
            # One Ctrl-C reaches a rank twice: from the terminal and from the launcher.
            if time.monotonic() - first_interrupt > 0.5:
                raise KeyboardInterrupt
            first_interrupt = min(first_interrupt, time.monotonic())
        handle(number)

    previous = {number: signal.signal(number, handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)
