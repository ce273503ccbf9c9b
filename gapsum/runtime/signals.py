"""Signals that ask a job to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with each such signal. A second Ctrl-C interrupts at once."""
    first_interrupt = float("inf")

    def handler(number: int, _: FrameType | None) -> None:
        nonlocal first_interrupt
        if number == signal.SIGINT:
            # One Ctrl-C reaches a rank twice: from the terminal and from the launcher.
            if time.monotonic() - first_interrupt > 0.5:
                raise KeyboardInterrupt
            first_interrupt = min(first_interrupt, time.monotonic())
        handle(number)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with on_signals(handler, *(number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP))):
        yield


@contextlib.contextmanager
def on_signals(handler: Callable[..., object] | signal.Handlers, *numbers: signal.Signals) -> Iterator[None]:
    """For the block. Only the main thread can handle signals, so in another this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
