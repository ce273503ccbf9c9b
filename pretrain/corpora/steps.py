"""Defines the steps that the readers and workers take: cleaning a part, merging runs, and writing a part.

Duplicates are found with two kinds of sorted run. A run of keys maps each duplicate key to the first document that has
it. A run of copies maps each later document with such a key to that first one.
"""

import functools
import gzip
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from cluster.ray_data.inputs import skip_rejected
from cluster.ray_data.job import require_visible
from gapsum.io import storage
from gapsum.io.parts import PartStore
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.output import json_line
from gapsum.text.sketches import Hashes, duplicate_keys, word_hashes
from pretrain.corpora import runs
from pretrain.corpora.overlap import OverlapIndex
from pretrain.corpora.pages import Page, read_pages
from pretrain.corpora.rules import PageFilter, PageRules
from pretrain.corpora.work_folder import OVERLAP_INDEX, WorkFolder, first_part_of, group_name, part_name

# The manifest shows this many of the documents that each rule removed.
EXAMPLES_PER_RULE = 3
_EXAMPLE_CHARACTERS = 200
# A document's number is its part's number * 2^_ROW_BITS + its row, so the numbers follow the order of the input.
_ROW_BITS = 18
# This bit is set in a document's number beside the key of a MinHash band, so that exact copies sort before near ones.
_NEAR_COPY_BIT = np.uint64(1 << 63)
_COPIES_AT_ONCE = 4_000_000

# A record says in JSON what a finished step has counted and written.
StepRecord = dict[str, Any]


class CorpusWorker:
    """Runs steps in one worker process, and loads what they need only once."""

    def __init__(self, work: WorkFolder, rules: PageRules, deduplicate: bool) -> None:
        require_visible(work.path, OVERLAP_INDEX)
        self.work = work
        self.deduplicate = deduplicate
        self._rules = rules

    @functools.cached_property
    def page_filter(self) -> PageFilter:
        """Return the filter, which loads the language model on its first use."""
        return PageFilter(self._rules)

    @functools.cached_property
    def overlaps(self) -> OverlapIndex:
        """Return the function that tells whether a document overlaps an excluded data set."""
        return OverlapIndex(storage.read_bytes(self.work.overlap_index_path))

    def __call__(self, step: "CleanStep | MergeStep | WriteStep") -> tuple[str, StepRecord]:
        """Run a step, mark it as finished, and return its name and record."""
        record = step.run(self)
        self.work.records.write(step.name, record)
        return step.name, record


@dataclass(frozen=True)
class PageSource:
    """Reads a group of input files, and yields a step for each unfinished part, the same ones each time."""

    work: WorkFolder
    group: int
    paths: tuple[str, ...]
    text_field: str | None
    encoding: str
    part_bytes: int
    finished_parts: frozenset[str]

    def __iter__(self) -> Iterator["CleanStep"]:
        parts: list[int] = []
        rejected: list[dict[str, Any]] = []
        items = itertools.chain.from_iterable(read_pages(path, self.text_field, self.encoding) for path in self.paths)
        pages: Iterator[Page] = skip_rejected(items, rejected)
        batches = batches_of_at_least(pages, lambda page: len(page.content), self.part_bytes, 1 << _ROW_BITS)
        for part, batch in enumerate(batches, first_part_of(self.group)):
            parts.append(part)
            if part_name(part) not in self.finished_parts:
                yield CleanStep(part, batch)
        self.work.records.write(group_name(self.group), {"parts": parts, "rejected": rejected})


@dataclass(frozen=True)
class CleanStep:
    """Filters the pages of one part, and stores the remaining documents with their run of keys."""

    part: int
    pages: list[Page]

    @property
    def name(self) -> str:
        """Return the name of this step's record."""
        return part_name(self.part)

    def run(self, worker: CorpusWorker) -> StepRecord:
        """Clean the part, and return its count of pages, what was removed, and its runs of copies."""
        lines: list[bytes] = []
        key_pairs = [runs.no_pairs()]
        removed: dict[str, Any] = {}
        languages: Counter[str] = Counter()
        for page in self.pages:
            verdict = worker.page_filter(page)
            hashes = word_hashes(verdict.words)
            if verdict.removed_by:
                _note_removal(removed, verdict.removed_by, page.url, verdict.text)
                if verdict.language:
                    languages[verdict.language] += 1
            elif worker.overlaps(hashes):
                _note_removal(removed, "overlaps an excluded data set", page.url, verdict.text)
            else:
                if worker.deduplicate:
                    key_pairs.append(_key_pairs(hashes, document_number=self.part << _ROW_BITS | len(lines)))
                lines.append(json_line({"text": verdict.text, "timestamp": page.timestamp, "url": page.url}))
        if languages:
            removed["language"]["languages"] = dict(languages)
        worker.work.write_documents(self.part, lines)
        keys, copies = runs.lowest_values(np.concatenate(key_pairs))
        worker.work.runs.write_bytes(self.name, runs.as_bytes(keys))
        copy_runs = _write_copies(worker.work, f"{self.name}-copies", [copies])
        return {"pages": len(self.pages), "removed": removed, "copies": copy_runs}


@dataclass(frozen=True)
class MergeStep:
    """Merges runs into one. In runs of keys, a document that shares a key with an earlier one is found to be a copy."""

    name: str
    run_names: tuple[str, ...]
    finds_copies: bool

    def run(self, worker: CorpusWorker) -> StepRecord:
        """Write the merged run, and return the runs of the copies that were found."""
        work = worker.work
        copy_runs: list[str] = []
        pending_copies: list[Hashes] = []
        with work.runs.writing(self.name) as file:
            for pairs, copies in runs.merge([work.runs.path(name) for name in self.run_names]):
                file.write(runs.as_bytes(pairs))
                if self.finds_copies and len(copies):
                    pending_copies.append(copies)
                if sum(map(len, pending_copies)) > _COPIES_AT_ONCE:
                    copy_runs += _write_copies(work, f"{self.name}-copies-{len(copy_runs)}", pending_copies)
                    pending_copies = []
        copy_runs += _write_copies(work, f"{self.name}-copies-{len(copy_runs)}", pending_copies)
        return {"copies": copy_runs}


@dataclass(frozen=True)
class WriteStep:
    """Writes a part into the corpus, without its copies."""

    part: int
    # This names the one run of all copies in the corpus, if there are any.
    copy_run: str | None
    output: PartStore

    @property
    def name(self) -> str:
        """Return the name of this step's record."""
        return f"{part_name(self.part)}-written"

    def run(self, worker: CorpusWorker) -> StepRecord:
        """Write the part's file if any document is left, and return its name, its count and what was removed."""
        lines = worker.work.read_documents(self.part)
        originals = self._originals_by_row(worker.work, len(lines))
        removed: dict[str, Any] = {}
        for row, original in originals.items():
            copy = orjson.loads(lines[row])
            rule = "near duplicate" if original & int(_NEAR_COPY_BIT) else "exact duplicate"
            _note_removal(removed, rule, copy["url"], copy["text"], original=original & ~int(_NEAR_COPY_BIT))
        kept = [line for row, line in enumerate(lines) if row not in originals]
        file = None
        if kept:
            self.output.write_bytes(part_name(self.part), gzip.compress(b"".join(kept), 6, mtime=0))
            file = part_name(self.part) + self.output.suffix
        return {"file": file, "documents": len(kept), "removed": removed}

    def _originals_by_row(self, work: WorkFolder, row_count: int) -> dict[int, int]:
        """Map the row of each copy in this part to the number of the document that it copies."""
        if self.copy_run is None:
            return {}
        first = self.part << _ROW_BITS
        pairs = runs.pairs_between(work.runs.path(self.copy_run), first, first + row_count)
        return {int(number) - first: int(original) for number, original in pairs}


def document_excerpt(work: WorkFolder, number: int) -> dict[str, str]:
    """Return the address and the beginning of the document that has this number."""
    part, row = divmod(number, 1 << _ROW_BITS)
    document = orjson.loads(work.read_documents(part)[row])
    return {"url": document["url"], "text": document["text"][:_EXAMPLE_CHARACTERS]}


def _key_pairs(hashes: Hashes, document_number: int) -> Hashes:
    """Pair each of a document's duplicate keys with its number. The first key is of the exact text."""
    keys = duplicate_keys(hashes)
    numbers = np.full_like(keys, document_number)
    numbers[1:] |= _NEAR_COPY_BIT
    return np.column_stack([keys, numbers])


def _write_copies(work: WorkFolder, name: str, copies: Sequence[Hashes]) -> list[str]:
    """Write pairs of (copy, original) as a run, unless there are none. Return the names of the runs written."""
    pairs = np.concatenate([runs.no_pairs(), *copies])
    if not len(pairs):
        return []
    pairs[:, 0] &= ~_NEAR_COPY_BIT
    run, _ = runs.lowest_values(pairs)
    work.runs.write_bytes(name, runs.as_bytes(run))
    return [name]


def _note_removal(removed: dict[str, Any], rule: str, url: str, text: str, **details: Any) -> None:
    """Count a document that `rule` removed, and keep it as an example if the rule has too few."""
    entry = removed.setdefault(rule, {"count": 0, "examples": []})
    entry["count"] += 1
    if len(entry["examples"]) < EXAMPLES_PER_RULE:
        entry["examples"].append({"url": url, "text": text[:_EXAMPLE_CHARACTERS], **details})
