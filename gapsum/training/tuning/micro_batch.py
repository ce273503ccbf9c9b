"""Chooses the size of a run's micro-batches, and remembers a smaller one after memory ran out. Needs no torch."""

import socket
from typing import Any

from gapsum.io import formats, storage
from gapsum.model.memory import OUT_OF_MEMORY_MESSAGE, HardwareLayout, MemoryFootprint, halve_micro_batch
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.progress import warn
from gapsum.training.run import RunFolder

# If even a quarter of what fitted during tuning runs out of memory, the micro-batch is not the cause.
_MAX_HALVINGS_AFTER_TUNING = 2


class MicroBatchSizer:
    """Sizes the micro-batches of a run on one hardware layout.

    The size is `--micro-batch-tokens`, or else an estimate from the memory. The run's `memory_limit.json` lowers it,
    but only while the layout and that flag are what they were when memory ran out.
    """

    def __init__(self, run: RunFolder, layout: HardwareLayout, requested_tokens: int | None) -> None:
        self._run = run
        self._layout = layout
        self._stored_layout = formats.HARDWARE_LAYOUT.dump(layout)
        self._requested_tokens = requested_tokens

    def initial_tokens(self, footprint: MemoryFootprint) -> int:
        """Return the tokens in a micro-batch with which the tuner begins."""
        tokens = self._requested_tokens or self._estimate_tokens(footprint)
        limit = self._applicable_limit()
        if limit and limit["tokens"] < tokens:
            tokens = limit["tokens"]
            warn(
                f"Micro-batches are limited to {tokens:,} tokens, since memory ran out. "
                f"Delete {_limit_path(self._run)} to lift that."
            )
        return tokens

    def store_limit(self, tokens: int, *, restart: bool = False, after_tuning: bool = False) -> None:
        """Limit the micro-batches of later starts. `restart` asks the job to start again at once."""
        halvings = self._halvings_after_tuning()
        if after_tuning:
            halvings += 1
        limit = {
            "layout": self._stored_layout,
            "asked": self._requested_tokens,
            "tokens": tokens,
            "restart": restart,
            "late_halvings": halvings,
        }
        storage.write_json(_limit_path(self._run), limit)

    def record_out_of_memory(self, tokens: int | None, *, after_tuning: bool) -> JobFailedError:
        """Store a smaller size for the next start if that may help, and return the error to raise.

        `tokens` is the size that did not fit, or None if memory ran out before any micro-batch. Any rank may call this
        alone, since the others may be stuck waiting for it.
        """
        smaller_tokens = halve_micro_batch(tokens) if tokens else None
        has_halved_in_vain = after_tuning and self._halvings_after_tuning() >= _MAX_HALVINGS_AFTER_TUNING
        if not smaller_tokens or has_halved_in_vain:
            storage.remove(_limit_path(self._run))  # The cause lies elsewhere, and a limit would outlast it.
            return JobFailedError(OUT_OF_MEMORY_MESSAGE)
        self.store_limit(smaller_tokens, restart=True, after_tuning=after_tuning)
        return JobFailedError(
            f"A GPU of {socket.gethostname()} ran out of memory. "
            f"The run resumes with micro-batches of {smaller_tokens:,} tokens."
        )

    def _applicable_limit(self) -> dict[str, Any] | None:
        """Return the stored limit, if it was made for this layout and this `--micro-batch-tokens`."""
        limit = read_memory_limit(self._run)
        if limit and limit["layout"] == self._stored_layout and limit["asked"] == self._requested_tokens:
            return limit
        return None

    def _halvings_after_tuning(self) -> int:
        limit = self._applicable_limit()
        return limit["late_halvings"] if limit else 0

    def _estimate_tokens(self, footprint: MemoryFootprint) -> int:
        """Return how many tokens fit the memory.

        The run stores the estimate for each layout, so that it resumes with the same micro-batches even if a later
        gapsum would estimate another size.
        """
        estimates: list[dict[str, Any]] = self._run.derived("micro_batches", list)
        for estimate in estimates:
            if estimate["layout"] == self._stored_layout:
                return estimate["tokens"]
        tokens = footprint.micro_batch_tokens(self._layout)
        estimates.append({"layout": self._stored_layout, "tokens": tokens})
        return tokens


def read_memory_limit(run: RunFolder) -> dict[str, Any]:
    """Return the contents of the run's `memory_limit.json`, or an empty dict if memory has never run out."""
    path = _limit_path(run)
    return storage.read_json(path) if storage.exists(path) else {}


def _limit_path(run: RunFolder) -> str:
    return storage.join(run.path, "memory_limit.json")
