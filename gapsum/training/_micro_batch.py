"""The size of a run's micro-batches, as the run remembers it. Needs no torch."""

import dataclasses
from typing import Any

from gapsum import _storage
from gapsum.training._memory import Footprint, Layout
from gapsum.training._run import RunFolder


class MicroBatch:
    def __init__(self, run: RunFolder, layout: Layout, asked: int | None) -> None:
        self._run, self._layout, self._asked = run, layout, asked
        self._case = {"layout": dataclasses.asdict(layout), "asked": asked}

    def tokens(self, footprint: Footprint) -> int:
        tokens, limit = self._asked or self._estimated(footprint), stored_limit(self._run)
        return min(tokens, limit["tokens"]) if limit.items() >= self._case.items() else tokens

    def limit_to(self, tokens: int, *, restart: bool) -> None:
        """After running out of memory. Any rank may call this, since the others may be stuck waiting for it."""
        _storage.write_json(_limit_path(self._run), self._case | {"tokens": tokens, "restart": restart})

    def _estimated(self, footprint: Footprint) -> int:
        """Stored for each layout, so that a resumed run makes the same micro-batches under any later estimate."""
        known, layout = self._run.derived("micro_batches", list[dict[str, Any]]), self._case["layout"]
        if not any(entry["layout"] == layout for entry in known):
            known.append({"layout": layout, "tokens": footprint.micro_batch_tokens(self._layout)})
        return next(entry["tokens"] for entry in known if entry["layout"] == layout)


def stored_limit(run: RunFolder) -> dict[str, Any]:
    path = _limit_path(run)
    return _storage.read_json(path) if _storage.exists(path) else {}


def _limit_path(run: RunFolder) -> str:
    return _storage.join(run.path, "memory_limit.json")
