"""The size of a run's micro-batches, as the run remembers it. Needs no torch."""

import socket
from typing import Any

from gapsum.io import formats, storage
from gapsum.model.memory import TOO_LITTLE_MEMORY, Footprint, HardwareLayout, smaller_than
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.progress import warn
from gapsum.training.run import RunFolder

# If a quarter of what passed the trial does not fit, the micro-batch is not the cause.
_MOST_LATE_HALVINGS = 2


class MicroBatch:
    def __init__(self, run: RunFolder, layout: HardwareLayout, asked: int | None) -> None:
        self._run, self._layout, self._asked = run, layout, asked
        self._case = {"layout": formats.HARDWARE_LAYOUT.dump(layout), "asked": asked}

    def tokens(self, footprint: Footprint) -> int:
        tokens, limit = self._asked or self._estimated(footprint), self._limit()
        if limit and limit["tokens"] < tokens:
            tokens, path = limit["tokens"], _limit_path(self._run)
            warn(f"Micro-batches are held to {tokens:,} tokens, since memory ran out. Delete {path} to lift that.")
        return tokens

    def limit_to(self, tokens: int, *, restart: bool = False, late: bool = False) -> None:
        limit = {"tokens": tokens, "restart": restart, "late_halvings": self._limit().get("late_halvings", 0) + late}
        storage.write_json(_limit_path(self._run), self._case | limit)

    def out_of_memory(self, tokens: int | None, *, late: bool) -> JobFailedError:
        """Notes a smaller size for the next start, if that may help. `late` is after a trial that succeeded.

        Any rank may call this, since the others may be stuck waiting for it.
        """
        smaller = tokens and smaller_than(tokens)
        if smaller and not (late and self._limit().get("late_halvings", 0) >= _MOST_LATE_HALVINGS):
            self.limit_to(smaller, restart=True, late=late)
            cause = f"A GPU of {socket.gethostname()} ran out of memory"
            return JobFailedError(f"{cause}. The run resumes with micro-batches of {smaller:,} tokens.")
        storage.remove(_limit_path(self._run))  # The cause lies elsewhere, and a limit would outlast it.
        return JobFailedError(TOO_LITTLE_MEMORY)

    def _limit(self) -> dict[str, Any]:
        limit = stored_limit(self._run)
        return limit if limit.items() >= self._case.items() else {}

    def _estimated(self, footprint: Footprint) -> int:
        """Stored for each layout, so that a resumed run makes the same micro-batches under any later estimate."""
        known, layout = self._run.derived("micro_batches", list[dict[str, Any]]), self._case["layout"]
        if not any(entry["layout"] == layout for entry in known):
            known.append({"layout": layout, "tokens": footprint.micro_batch_tokens(self._layout)})
        return next(entry["tokens"] for entry in known if entry["layout"] == layout)


def stored_limit(run: RunFolder) -> dict[str, Any]:
    path = _limit_path(run)
    return storage.read_json(path) if storage.exists(path) else {}


def _limit_path(run: RunFolder) -> str:
    return storage.join(run.path, "memory_limit.json")
