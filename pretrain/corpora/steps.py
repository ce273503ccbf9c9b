"""What the actors do. Each step ends by writing its record, so a step without one is done again."""

import functools
import gzip
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from cluster.ray_data.inputs import accepted
from cluster.ray_data.job import require_visible
from gapsum.io import storage
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.output import json_line
from gapsum.text.sketches import Hashes, duplicate_keys, word_hashes
from pretrain.corpora import runs
from pretrain.corpora.overlap import Overlap
from pretrain.corpora.pages import Page, read_pages
from pretrain.corpora.rules import Judge, PageFilter

OVERLAP_INDEX = "overlap.index"
EXAMPLES, _EXAMPLE_CHARACTERS = 3, 200
# A document's number is its part's * 2^_ROW_BITS + its row, so numbers follow the order of the input.
_ROW_BITS, _PARTS_IN_GROUP_BITS = 18, 22
# Set in a number that stands with a band. It sorts an exact copy before a near one.
_NEAR = np.uint64(1 << 63)
_COPIES_AT_ONCE = 4_000_000


def part_name(part: int) -> str:
    return "part-{:05d}-{:05d}".format(*divmod(part, 1 << _PARTS_IN_GROUP_BITS))


def note_removal(removed: dict[str, Any], rule: str, url: str, text: str, **more: Any) -> None:
    entry = removed.setdefault(rule, {"count": 0, "examples": []})
    entry["count"] += 1
    if len(entry["examples"]) < EXAMPLES:
        entry["examples"].append({"url": url, "text": text[:_EXAMPLE_CHARACTERS], **more})


class CorpusWorker:
    """An actor's state. `work` is the folder of the files between the steps."""

    def __init__(self, work: str, rules: PageFilter, deduplicate: bool) -> None:
        self.work, self._rules, self.deduplicate = work, rules, deduplicate
        require_visible(work, OVERLAP_INDEX)

    def path(self, name: str) -> str:
        return storage.join(self.work, name)

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self._rules)

    @functools.cached_property
    def overlaps(self) -> Overlap:
        return Overlap(storage.read_bytes(self.path(OVERLAP_INDEX)))

    def documents(self, part: int) -> list[bytes]:
        path = self.path(f"{part_name(part)}.lines")
        try:
            return gzip.decompress(storage.read_bytes(path)).splitlines(keepends=True)
        except (OSError, EOFError, zlib.error) as error:
            raise JobFailedError(f"{path} is damaged. Remove {self.work} to begin again.") from error

    def __call__(self, step: "Clean | Merge | Write") -> tuple[str, dict[str, Any]]:
        record = step.run(self)
        storage.write_json(self.path(f"{step.name}.json"), record, indent=None)
        return step.name, record


@dataclass(frozen=True)
class Clean:
    """Applies the rules to some pages, and keys those that remain."""

    part: int
    pages: list[Page]

    @property
    def name(self) -> str:
        return part_name(self.part)

    def run(self, worker: CorpusWorker) -> dict[str, Any]:
        lines: list[bytes] = []
        pairs, removed = [np.empty((0, 2), np.uint64)], dict[str, Any]()
        for page in self.pages:
            verdict = worker.judge(page)
            hashes = word_hashes(verdict.words)
            if rule := verdict.removed_by or (worker.overlaps(hashes) and "overlaps an excluded data set"):
                note_removal(removed, rule, page.url, verdict.text)
                continue
            if worker.deduplicate:
                keys = duplicate_keys(hashes)
                numbers = np.full_like(keys, self.part << _ROW_BITS | len(lines))
                numbers[1:] |= _NEAR
                pairs.append(np.column_stack([keys, numbers]))
            lines.append(json_line({"text": verdict.text, "timestamp": page.timestamp, "url": page.url}))
        storage.write_bytes(worker.path(f"{self.name}.lines"), gzip.compress(b"".join(lines), 1, mtime=0))
        firsts, losers = runs.lowest_values(np.concatenate(pairs))
        storage.write_bytes(worker.path(f"{self.name}.run"), runs.as_bytes(firsts))
        copies = _write_copies(worker, f"{self.name}-copies", [losers])
        return {"pages": len(self.pages), "removed": removed, "copies": copies}


def _write_copies(worker: CorpusWorker, name: str, losers: Sequence[Hashes]) -> list[str]:
    """A run from each copy's number to that of an earlier document. Returns its name, if there is any copy."""
    pairs = np.concatenate(losers)
    if not len(pairs):
        return []
    pairs[:, 0] &= ~_NEAR
    storage.write_bytes(worker.path(f"{name}.run"), runs.as_bytes(runs.lowest_values(pairs)[0]))
    return [name]


@dataclass(frozen=True)
class Merge:
    """Merges runs into one. In runs of keys, a document that shares a key with an earlier one is a copy."""

    name: str
    run_names: tuple[str, ...]
    of_keys: bool

    def run(self, worker: CorpusWorker) -> dict[str, Any]:
        copies: list[str] = []
        losers = [np.empty((0, 2), np.uint64)]
        with storage.writing(worker.path(f"{self.name}.run")) as file:
            for firsts, others in runs.merged([worker.path(f"{run}.run") for run in self.run_names]):
                file.write(runs.as_bytes(firsts))
                losers += [others] if self.of_keys and len(others) else []
                if sum(map(len, losers)) > _COPIES_AT_ONCE:
                    copies += _write_copies(worker, f"{self.name}-copies-{len(copies)}", losers)
                    del losers[1:]
        return {"copies": copies + _write_copies(worker, f"{self.name}-copies-{len(copies)}", losers)}


@dataclass(frozen=True)
class Write:
    """Writes a part into the corpus, without its copies."""

    part: int
    copies: str | None
    folder: str

    @property
    def name(self) -> str:
        return f"{part_name(self.part)}-written"

    def run(self, worker: CorpusWorker) -> dict[str, Any]:
        first, lines, removed = self.part << _ROW_BITS, worker.documents(self.part), dict[str, Any]()
        found = runs.pairs_between(worker.path(f"{self.copies}.run"), first, first + len(lines)) if self.copies else ()
        originals = {int(number) - first: int(original) for number, original in found}
        for row, original in originals.items():
            copy, rule = orjson.loads(lines[row]), "near duplicate" if original & int(_NEAR) else "exact duplicate"
            note_removal(removed, rule, copy["url"], copy["text"], original=original & ~int(_NEAR))
        kept = [line for row, line in enumerate(lines) if row not in originals]
        file = f"{part_name(self.part)}.jsonl.gz" if kept else None
        if file:
            storage.write_bytes(storage.join(self.folder, file), gzip.compress(b"".join(kept), 6, mtime=0))
        return {"file": file, "documents": len(kept), "removed": removed}


def document_numbered(worker: CorpusWorker, number: int) -> dict[str, str]:
    part, row = divmod(number, 1 << _ROW_BITS)
    document = orjson.loads(worker.documents(part)[row])
    return {"url": document["url"], "text": document["text"][:_EXAMPLE_CHARACTERS]}


@dataclass(frozen=True)
class Reading:
    """A group of input files. Iterating gives its parts that are not done, the same each time."""

    group: int
    paths: tuple[str, ...]
    text_field: str | None
    part_bytes: int
    done: frozenset[int]
    record_path: str
    edition: int  # Of the reader's rules.

    def __iter__(self) -> Iterator[Clean]:
        parts: list[int] = []
        rejected: list[dict[str, Any]] = []
        pages = accepted(lambda path: read_pages(path, self.text_field, self.edition), self.paths, rejected)
        batches = batched(pages, lambda page: len(page.content), self.part_bytes, most=1 << _ROW_BITS)
        for part, batch in enumerate(batches, self.group << _PARTS_IN_GROUP_BITS):
            parts.append(part)
            if part not in self.done:
                yield Clean(part, batch)
        storage.write_json(self.record_path, {"parts": parts, "rejected": rejected}, indent=None)


def parts_done(group: int, names: set[str]) -> frozenset[int]:
    """Parts end in any order, but a gap is no wider than the workers are many. One that is missed is done again."""
    first, done, missing = group << _PARTS_IN_GROUP_BITS, [], 0
    for part in itertools.count(first):
        if f"{part_name(part)}.json" in names:
            done.append(part)
        elif (missing := missing + 1) > 64:
            break
    return frozenset(done)
