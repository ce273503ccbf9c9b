"""Counts this process's signs of progress, so that a watchdog in another thread can tell when it has stalled."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Pulse:
    """The signs of progress of a process. `PULSE` is the only instance."""

    beats: int = 0
    # Whether the present work beats at short, even intervals, as training steps do. The watchdog then waits less long.
    is_steady: bool = False
    # The seconds that the last two training steps took. Two are kept, since one may have compiled or been suspended.
    recent_steps: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=2))

    def beat(self) -> None:
        """Record that the work has advanced. Anything that may take minutes calls this now and then."""
        self.beats += 1

    @contextlib.contextmanager
    def steady(self, is_steady: bool) -> Iterator[None]:
        """Declare for the block whether beats are to be expected at short, even intervals."""
        was_steady = self.is_steady
        self.is_steady = is_steady
        try:
            yield
        finally:
            self.beat()
            self.is_steady = was_steady


PULSE = Pulse()
