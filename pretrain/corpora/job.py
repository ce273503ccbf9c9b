"""Builds a corpus in its folder: cleans every part, merges the keys, merges the copies, and writes every part."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from cluster.ray_data.inputs import InputPlan, plan_input
from cluster.ray_data.job import MANIFEST_FILE, REJECTED_FILE, JobStart, ResumableJob
from cluster.ray_data.job_record import JobRecord
from cluster.ray_data.workers import Workers, WorkerSpec
from gapsum.io import formats, storage
from gapsum.io.folder import require_unused_folder
from gapsum.io.parts import PartStore
from gapsum.records import CorpusFile
from gapsum.records.find import UNFINISHED_FOLDER
from gapsum.runtime.batching import group_by
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress
from pretrain.corpora.languages import describe_other_languages
from pretrain.corpora.overlap import build_overlap_index, held_out_texts
from pretrain.corpora.rules import PageRules
from pretrain.corpora.steps import (
    EXAMPLES_PER_RULE,
    CorpusWorker,
    MergeStep,
    PageSource,
    StepRecord,
    WriteStep,
    document_excerpt,
)
from pretrain.corpora.work_folder import WorkFolder, first_part_of, group_name, part_name
from tokenizer.language import language_of_corpus

RUNS_MERGED_AT_ONCE = 64
_STEPS_PER_SOURCE = 64

# This holds the manifest's counts of pages, documents, bad records, removals and files.
Counts = dict[str, Any]


class CorpusJob(ResumableJob[Counts]):
    """Directs the workers. This process holds a small record for each part, and no documents."""

    FORMAT = formats.CORPUS
    KEYS = formats.CORPUS_JOB
    RECORD_FILE = ".job.json"
    BAD_INPUT_FILE = f"{UNFINISHED_FOLDER}/refused"

    def __init__(
        self, out: str, settings: Mapping[str, Any], files: list[CorpusFile], rules: PageRules, exclude: Sequence[str]
    ) -> None:
        super().__init__(out, settings, files)
        self.work = WorkFolder(self.path(UNFINISHED_FOLDER))
        self._output = PartStore(self.folder, ".jsonl.gz")
        self._rules = rules
        self._exclude = exclude

    def _require_unused(self) -> None:
        require_unused_folder(self.folder, "a corpus")

    def _plan(self, files: Sequence[CorpusFile], stored: JobRecord | None) -> InputPlan:
        return plan_input(files, stored.batch_bytes if stored else None)

    def _begun_groups(self) -> set[int]:
        return self.work.begun_groups()

    def _complete_groups(self) -> set[int]:
        return self.work.cleaned_groups()

    def _prepare(self, start: JobStart) -> None:
        self.work.records.remove_partial_files()
        if start.kept_groups is not None:
            self.work.keep_only(start.kept_groups)
            for name in self._output.names():
                if name.startswith("part-"):
                    self._output.remove(name)
        # All parts must be cleaned against the same index, so it is made anew only when no part is kept.
        keeps_no_part = start.stored is None or start.kept_groups == set()
        if keeps_no_part or not storage.exists(self.work.overlap_index_path):
            index = build_overlap_index(held_out_texts(self._exclude, self.folder, self.settings["encoding"]))
            storage.write_bytes(self.work.overlap_index_path, index)

    def _work(self, plan: InputPlan, workers: Workers) -> Counts:
        deduplicate = not self.settings["keep_duplicates"]
        spec = WorkerSpec(
            make_worker=functools.partial(CorpusWorker, self.work, self._rules, deduplicate),
            batch_bytes=2 * plan.batch_bytes,
            max_readers=plan.max_readers,
        )
        runner = _StepRunner(self.work, workers, spec)

        groups = runner.clean(plan, self.settings["text_field"], self.settings["encoding"])
        parts = [part for group in groups for part in group["parts"]]
        part_names = [part_name(part) for part in parts]
        cleaned = [self.work.records.read(name) for name in part_names]

        copy_runs = [name for record in cleaned for name in record["copies"]]
        if deduplicate:
            _, copy_runs_across_parts = runner.merge("keys", part_names)
            copy_runs += copy_runs_across_parts
        copy_run, _ = runner.merge("copies", copy_runs)

        written = runner.run_missing("Writing", [WriteStep(part, copy_run, self._output) for part in parts])
        return {
            "pages": sum(record["pages"] for record in cleaned),
            "documents": sum(record["documents"] for record in written),
            "rejected_records": self._write_rejected(entry for group in groups for entry in group["rejected"]),
            "removed": self._sum_removals([*cleaned, *written]),
            "files": {record["file"]: record["documents"] for record in written if record["file"]},
        }

    def _sum_removals(self, records: Sequence[StepRecord]) -> dict[str, Any]:
        """Return each rule's count and first examples. The rule that removed most comes first."""
        removed: dict[str, Any] = {}
        for record in records:
            for rule, entry in record["removed"].items():
                total = removed.setdefault(rule, {"count": 0, "examples": []})
                total["count"] += entry["count"]
                total["examples"] = [*total["examples"], *entry["examples"]][:EXAMPLES_PER_RULE]
                if "languages" in entry:
                    languages = Counter(total.get("languages")) + Counter(entry["languages"])
                    total["languages"] = dict(languages.most_common())
        for total in removed.values():
            for example in total["examples"]:
                if "original" in example:
                    example["original"] = document_excerpt(self.work, example["original"])
        return {rule: removed[rule] for rule in sorted(removed, key=lambda rule: -removed[rule]["count"])}

    def _finish(self, plan: InputPlan, result: Counts) -> None:
        if not result["documents"]:
            for name in (REJECTED_FILE, self.RECORD_FILE, UNFINISHED_FOLDER):  # This frees it for other settings.
                storage.remove(self.path(name))
            by_rule = ", ".join(f"{rule}: {entry['count']:,}" for rule, entry in result["removed"].items())
            reasons = f" ({by_rule})" if by_rule else ""
            remedy = describe_other_languages(result, self._rules.language) or "Check the input and the filters."
            raise GapsumError(f"No document is left of {result['pages']:,} pages{reasons}. {remedy}")
        manifest = self.FORMAT.header | {"settings": self.settings} | result
        if input_language := language_of_corpus(self.files):
            manifest["input_language"] = input_language.code
        storage.write_json(self.path(MANIFEST_FILE), manifest)
        storage.remove(self.work.path)


class _StepRunner:
    """Hands to the workers those steps that no earlier start of the job has finished."""

    def __init__(self, work: WorkFolder, workers: Workers, spec: WorkerSpec) -> None:
        self._work, self._workers, self._spec = work, workers, spec
        self._finished_earlier = work.records.names()

    def clean(self, plan: InputPlan, text_field: str | None, encoding: str) -> list[StepRecord]:
        """Clean the parts of all groups of files, and return each group's record."""
        finished_by_prefix = group_by(self._finished_earlier, _group_prefix)
        groups = range(len(plan.groups))
        cleaned_groups = self._work.cleaned_groups()
        sources = []
        for group in groups:
            if group not in cleaned_groups:
                prefix = _group_prefix(part_name(first_part_of(group)))
                finished_parts = frozenset(finished_by_prefix.get(prefix, ()))
                source = PageSource(
                    work=self._work,
                    group=group,
                    paths=plan.paths(group),
                    text_field=text_field,
                    encoding=encoding,
                    part_bytes=plan.batch_bytes,
                    finished_parts=finished_parts,
                )
                sources.append(source)
        if sources:
            with Progress("Cleaning", None, "pages") as progress:
                begun_groups = set()
                for name, record in self._workers.run(self._spec, sources):
                    begun_groups.add(_group_prefix(name))
                    progress.advance(record["pages"], f"input {len(begun_groups):,} of {len(sources):,}")
        return [self._work.records.read(group_name(group)) for group in groups]

    def merge(self, kind: Literal["keys", "copies"], runs: list[str]) -> tuple[str | None, list[str]]:
        """Merge runs in rounds, down to one. Return that run, if any, and the runs of the copies that were found."""
        copy_runs = []
        level = 0
        while len(runs) > 1:
            level += 1
            steps = []
            for start in range(0, len(runs), RUNS_MERGED_AT_ONCE):
                run_names = tuple(runs[start : start + RUNS_MERGED_AT_ONCE])
                steps.append(MergeStep(f"{kind}-{level}-{start}", run_names, finds_copies=kind == "keys"))
            for record in self.run_missing(f"Merging {kind}", steps):
                copy_runs += record["copies"]
            runs = [step.name for step in steps]
        merged_run = runs[0] if runs else None
        return merged_run, copy_runs

    def run_missing(self, title: str, steps: Sequence[MergeStep | WriteStep]) -> list[StepRecord]:
        """Run the steps that are not finished, and return the records of all."""
        missing = [step for step in steps if step.name not in self._finished_earlier]
        if missing:
            starts = range(0, len(missing), _STEPS_PER_SOURCE)
            sources = [missing[start : start + _STEPS_PER_SOURCE] for start in starts]
            with Progress(title, len(steps), "files", done=len(steps) - len(missing)) as progress:
                for _ in self._workers.run(self._spec, sources):
                    progress.advance()
        return [self._work.records.read(step.name) for step in steps]


def _group_prefix(name: str) -> str:
    """Return the beginning of a part's name, which all parts of its group share."""
    return name.rpartition("-")[0]
