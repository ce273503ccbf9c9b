"""Runs the steps in order: clean every part, merge the keys, merge the copies, write every part, report."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress
from pretrain.corpora.steps import (
    EXAMPLES,
    CorpusWorker,
    Merge,
    Reading,
    Write,
    document_numbered,
    part_name,
    parts_done,
)
from pretrain.sharding.plan import Plan
from pretrain.shards.manifest import REJECTED_FILE

# Runs each step of some sources through a worker, in any order, and yields its name and record.
Run = Callable[[Sequence[Iterable[Any]]], Iterable[tuple[str, dict[str, Any]]]]

RUNS_MERGED_AT_ONCE = 64
_STEPS_IN_A_SOURCE = 64


class CorpusJob:
    """The caller owns the folder. This process holds a small record for each part, and no document."""

    def __init__(self, folder: str, shop: CorpusWorker, plan: Plan, text_field: str | None, run: Run) -> None:
        self._folder, self._shop, self._plan, self._text_field, self._run = folder, shop, plan, text_field, run
        storage.remove_partial_files(shop.work)
        self._stored = set(storage.list_names(shop.work))
        self._record = functools.cache(lambda name: storage.read_json(shop.path(f"{name}.json")))

    def run(self) -> dict[str, Any]:
        """Returns the counts."""
        groups = self._clean()
        parts = [part for group in groups for part in group["parts"]]
        cleaned = [self._record(part_name(part)) for part in parts]
        _, found = self._merge("keys", list(map(part_name, parts)) if self._shop.deduplicate else [])
        copies, _ = self._merge("copies", [name for record in cleaned for name in record["copies"]] + found)
        written = self._do("Writing", [Write(part, copies, self._folder) for part in parts])
        rejected = [entry for group in groups for entry in group["rejected"]]
        lines = b"".join(json.dumps(entry).encode() + b"\n" for entry in rejected)
        storage.write_bytes(storage.join(self._folder, REJECTED_FILE), lines)
        return {
            "pages": sum(record["pages"] for record in cleaned),
            "documents": sum(record["documents"] for record in written),
            "rejected_records": len(rejected),
            "removed": self._removals([*cleaned, *written]),
            "files": {record["file"]: record["documents"] for record in written if record["file"]},
        }

    def _clean(self) -> list[dict[str, Any]]:
        plan, readings = self._plan, []
        names = [f"group-{group:05d}" for group in range(len(plan.groups))]
        for group, (name, files) in enumerate(zip(names, plan.groups, strict=True)):
            done = parts_done(group, self._stored)
            if f"{name}.json" not in self._stored or not done.issuperset(self._record(name)["parts"]):
                paths, end = tuple(file.path for file in files), self._shop.path(f"{name}.json")
                readings.append(Reading(group, paths, self._text_field, plan.tar_text_bytes, done, end))
        with Progress("Cleaning", None, "pages") as progress:
            begun: set[str] = set()
            for name, record in self._run(readings) if readings else ():
                begun.add(name.rpartition("-")[0])
                progress.advance(record["pages"], f"input {len(begun):,} of {len(readings):,}")
        return [self._record(name) for name in names]

    def _merge(self, kind: str, runs: list[str]) -> tuple[str | None, list[str]]:
        """In rounds, down to one run. Returns it, and the runs of copies that were found."""
        copies, level, size = [], 0, RUNS_MERGED_AT_ONCE
        while len(runs) > 1:
            level += 1
            starts = range(0, len(runs), size)
            steps = [Merge(f"{kind}-{level}-{at}", tuple(runs[at : at + size]), kind == "keys") for at in starts]
            copies += [name for record in self._do(f"Merging {kind}", steps) for name in record["copies"]]
            runs = [step.name for step in steps]
        return next(iter(runs), None), copies

    def _do(self, title: str, steps: Sequence[Merge | Write]) -> list[dict[str, Any]]:
        if left := [step for step in steps if f"{step.name}.json" not in self._stored]:
            sources = [left[at : at + _STEPS_IN_A_SOURCE] for at in range(0, len(left), _STEPS_IN_A_SOURCE)]
            with Progress(title, len(steps), "files", done=len(steps) - len(left)) as progress:
                for _ in self._run(sources):
                    progress.advance()
        return [self._record(step.name) for step in steps]

    def _removals(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        removed: dict[str, Any] = {}
        for record in records:
            for rule, entry in record["removed"].items():
                total = removed.setdefault(rule, {"count": 0, "examples": []})
                total["count"] += entry["count"]
                total["examples"] = [*total["examples"], *entry["examples"]][:EXAMPLES]
        for example in (example for total in removed.values() for example in total["examples"]):
            if "original" in example:
                example["original"] = document_numbered(self._shop, example["original"])
        return dict(sorted(removed.items(), key=lambda item: -item[1]["count"]))


def forget_groups(folder: str, work: str, groups: Sequence[int]) -> None:
    """Remove these groups' parts, and all that was merged or written."""
    theirs = (
        *(f"{kind}-{group:05d}{end}" for group in groups for kind, end in (("part", "-"), ("group", "."))),
        "keys-",
        "copies-",
    )
    for name in storage.list_names(work):
        if name.startswith(theirs) or name.endswith("-written.json"):
            storage.remove(storage.join(work, name))
    for name in storage.list_names(folder):
        if name.startswith("part-") and name.endswith(".jsonl.gz"):
            storage.remove(storage.join(folder, name))


def require_documents(counts: Mapping[str, Any]) -> None:
    if not counts["documents"]:
        rules = ", ".join(f"{rule}: {entry['count']:,}" for rule, entry in counts["removed"].items())
        raise GapsumError(f"No document is left of {counts['pages']:,} pages" + (f" ({rules})." if rules else "."))
