"""Whether this process gets on with its work, for a watchdog in another thread."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Pulse:
    beats: int = 0
    # Whether the work is of a kind whose beats come at even, short intervals.
    is_steady: bool = False
    # The seconds of the last two. One of them may have compiled, or been suspended.
    recent_steps: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=2))

    def beat(self) -> None:
        self.beats += 1

    @contextlib.contextmanager
    def steady(self, is_steady: bool) -> Iterator[None]:
        before, self.is_steady = self.is_steady, is_steady
        try:
            yield
        finally:
            self.beat()
            self.is_steady = before


PULSE = Pulse()
