"""Runs the steps in order: clean every part, merge the keys, merge the copies, write every part, report."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from cluster.ray_data.inputs import InputPlan, plan_for
from cluster.ray_data.job import REJECTED_FILE, Pipeline, ResumableJob, Run
from gapsum.io import formats, storage
from gapsum.io.folder import require_unused
from gapsum.records import CorpusFile
from gapsum.records.find import UNFINISHED_FOLDER
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress
from pretrain.corpora.overlap import held_out_texts, overlap_index
from pretrain.corpora.rules import PageFilter
from pretrain.corpora.steps import (
    EXAMPLES,
    OVERLAP_INDEX,
    CorpusWorker,
    Merge,
    Reading,
    Write,
    document_numbered,
    part_name,
    parts_done,
)

MANIFEST_FILE = "manifest.json"
RUNS_MERGED_AT_ONCE = 64
_STEPS_IN_A_SOURCE = 64


class CorpusJob(ResumableJob):
    """This process holds a small record for each part, and no document."""

    FORMAT, KEYS = formats.CORPUS, formats.CORPUS_JOB
    RECORD_FILE, REFUSAL_FILE = ".job.json", f"{UNFINISHED_FOLDER}/refused"

    def __init__(
        self, out: str, settings: Mapping[str, Any], files: list[CorpusFile], rules: PageFilter, exclude: Sequence[str]
    ) -> None:
        super().__init__(out, settings, files)
        self.work, self._exclude = self.path(UNFINISHED_FOLDER), exclude
        self._make_worker = functools.partial(CorpusWorker, self.work, rules, not settings["keep_duplicates"])
        self._record = functools.cache(lambda name: storage.read_json(storage.join(self.work, f"{name}.json")))

    def _planned(self) -> InputPlan:
        return plan_for(self.files, self.stored.batch_bytes if self.stored else None)

    def _require_unused(self) -> None:
        require_unused(self.folder, "a corpus")

    def _prepare(self, kept_groups: Collection[int] | None) -> None:
        index = storage.join(self.work, OVERLAP_INDEX)
        if self.stored is None or not storage.exists(index):
            held_out = held_out_texts(self._exclude, self.folder)
            storage.write_bytes(index, overlap_index(held_out, self.settings["text_rules"]))
        storage.remove_partial_files(self.work)
        if kept_groups is not None:
            self._keep_only(kept_groups)

    def _keep_only(self, groups: Collection[int]) -> None:
        """Remove the other groups' parts, and all that was merged or written."""
        for name in storage.list_names(self.work):
            group = re.match(r"(?:part|group)-(\d+)", name)
            is_merged_or_written = name.startswith(("keys-", "copies-")) or name.endswith("-written.json")
            if is_merged_or_written or (group and int(group[1]) not in groups):
                storage.remove(storage.join(self.work, name))
        for name in storage.list_names(self.folder):
            if name.startswith("part-") and name.endswith(".jsonl.gz"):
                storage.remove(self.path(name))

    def _workers(self, pipeline: Pipeline) -> AbstractContextManager[Run]:
        return pipeline(self._make_worker, batch_bytes=2 * self.plan.batch_bytes)

    def _work(self, run: Run) -> None:
        self._run, self._done = run, set(storage.list_names(self.work))
        groups = self._clean()
        parts = [part for group in groups for part in group["parts"]]
        cleaned = [self._record(part_name(part)) for part in parts]
        _, found = self._merge("keys", [] if self.settings["keep_duplicates"] else list(map(part_name, parts)))
        copies, _ = self._merge("copies", [name for record in cleaned for name in record["copies"]] + found)
        written = self._do("Writing", [Write(part, copies, self.folder) for part in parts])
        self._counts: dict[str, Any] = {
            "pages": sum(record["pages"] for record in cleaned),
            "documents": sum(record["documents"] for record in written),
            "rejected_records": self._write_rejected(entry for group in groups for entry in group["rejected"]),
            "removed": self._removals([*cleaned, *written]),
            "files": {record["file"]: record["documents"] for record in written if record["file"]},
        }

    def _finish(self) -> None:
        counts = self._counts
        if not counts["documents"]:  # The folder is free for other settings.
            for name in (REJECTED_FILE, self.RECORD_FILE, UNFINISHED_FOLDER):
                storage.remove(self.path(name))
            rules = ", ".join(f"{rule}: {entry['count']:,}" for rule, entry in counts["removed"].items())
            raise GapsumError(f"No document is left of {counts['pages']:,} pages" + (f" ({rules})." if rules else "."))
        storage.write_json(self.path(MANIFEST_FILE), self.FORMAT.header | {"settings": self.settings} | counts)
        storage.remove(self.work)

    def _clean(self) -> list[dict[str, Any]]:
        plan, text_field, readings = self.plan, self.settings["text_field"], []
        names = [f"group-{group:05d}" for group in range(len(plan.groups))]
        for group, name in enumerate(names):
            done = parts_done(group, self._done)
            if f"{name}.json" not in self._done or not done.issuperset(self._record(name)["parts"]):
                end = storage.join(self.work, f"{name}.json")
                readings.append(
                    Reading(group, plan.paths(group), text_field, plan.batch_bytes, done, end, self.reading)
                )
        with Progress("Cleaning", None, "pages") as progress:
            begun: set[str] = set()
            for name, record in self._run(readings):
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
        if left := [step for step in steps if f"{step.name}.json" not in self._done]:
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
                example["original"] = document_numbered(self._make_worker(), example["original"])
        return dict(sorted(removed.items(), key=lambda item: -item[1]["count"]))
