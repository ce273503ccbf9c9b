"""Holds the two versions of the rules that divide a data set, and finds the version that a command must use.

Work that is continued keeps the version that it was begun with. All that differs between the versions is here.
"""

import hashlib
import itertools
import posixpath
from collections.abc import Sequence
from typing import Any

import regex

from cluster.jobs.submission import Submission
from finetune.data.split import FoldAssignment, Groups, assign_folds, find_groups, require_enough_groups
from gapsum.io import storage
from gapsum.io.formats import FIRST_SPLIT_RULES, SPLIT_RULES
from gapsum.labelled.catalog import KnownDataset, dataset_path
from gapsum.labelled.rows import InputSettings, LabelledExample
from gapsum.labelled.split_files import split_of, splits_by_name
from gapsum.runtime.credentials import redact
from gapsum.runtime.progress import say_once
from gapsum.training.branching.origin import origin_run
from gapsum.training.reporting.progress import is_run
from gapsum.training.run import FOLDS_FOLDER, RunFolder


class SplitRules:
    """These are the default rules, under which copies and threads stay on one side."""

    version = SPLIT_RULES
    # This goes into the cache key of a set that is read from files. Raise it when the same files give other rows.
    files_cache_key = 4
    # This goes into the cache key of a set of which a split may be drawn.
    drawing_cache_key = b"2"

    def splits_by_name(self, files: Sequence[str], root: str, known: KnownDataset | None) -> dict[str, str | None]:
        """Return the split that each file's name or folder gives, if any."""
        return splits_by_name(files, root, known)

    def find_groups(self, rows: Sequence[LabelledExample]) -> Groups:
        """Return the groups of rows that a drawn split must not divide."""
        return find_groups(rows)

    def assign_folds(self, rows: Sequence[LabelledExample], folds: int) -> FoldAssignment:
        """Divide the rows into folds."""
        return assign_folds(rows, folds)


class FirstSplitRules(SplitRules):
    """These are `--split-rules 1`, which draw single rows and find the names of splits inside longer words."""

    version = FIRST_SPLIT_RULES
    # These keys never change, so that a stopped run finds the cached rows that it began with.
    files_cache_key = 2
    drawing_cache_key = b""

    def splits_by_name(self, files: Sequence[str], root: str, known: KnownDataset | None) -> dict[str, str | None]:
        ascii_word = regex.compile("[a-z]+")
        return {
            file: None if "ca_test" in file.removeprefix(root) else split_of(file, root, ascii_word) for file in files
        }

    def find_groups(self, rows: Sequence[LabelledExample]) -> Groups:
        return Groups(len(rows))

    def assign_folds(self, rows: Sequence[LabelledExample], folds: int) -> FoldAssignment:
        """Deal the different documents to the folds in turn, in the order of their hashes."""
        hashes = [hashlib.sha256("".join(row.document.lower().split()).encode()).digest() for row in rows]
        different_hashes = sorted(set(hashes))
        require_enough_groups(len(different_hashes), folds)
        fold_by_hash = dict(zip(different_hashes, itertools.cycle(range(1, folds + 1))))
        return FoldAssignment([fold_by_hash[digest] for digest in hashes], warnings=[])


RULES_BY_VERSION = {rules.version: rules for rules in (FirstSplitRules(), SplitRules())}


def resolve_split_rules(settings: InputSettings) -> int:
    """Return `--split-rules`, or else the version of the run, sweep, recipe or model that the command continues.

    Under other rules, a model would be tested on rows that it has trained on.
    """
    values: dict[str, Any] = vars(settings)
    if given := values.get("split_rules"):
        return given
    if not values.get("out"):
        return SPLIT_RULES
    out = storage.absolute(values["out"])
    runs = [out, storage.join(out, FOLDS_FOLDER, "1")]
    if checkpoint := values.get("cool_down_from"):
        runs.append(origin_run(checkpoint).path)
    for run in runs:
        if rules := _rules_of_run(run):
            return rules
    datasets = _as_sequence(values.get("dataset") or values.get("datasets"))  # A sweep has several, and several models.
    if any(_was_trained_on_first_split(model, datasets) for model in _as_sequence(values.get("init"))):
        return FIRST_SPLIT_RULES
    return Submission.split_rules_around(out) or SPLIT_RULES


def _as_sequence(value: str | Sequence[str] | None) -> Sequence[str]:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _rules_of_run(folder: str) -> int | None:
    return RunFolder(folder).identity.get("split_rules") if is_run(folder) else None


def _was_trained_on_first_split(model: str, datasets: Sequence[str]) -> bool:
    """Tell whether `model` comes from a run that divided one of `datasets` by the first rules."""
    folder = storage.absolute(model)
    if folder.endswith(("/model", "/adapter")):
        folder = posixpath.dirname(folder)
    if _rules_of_run(folder) != FIRST_SPLIT_RULES:
        return False
    run = RunFolder(folder)
    trained_on = run.stored_settings(run.config["command"]).get("dataset")
    if trained_on is None or _location(trained_on) not in map(_location, datasets):
        return False
    say_once(f"{folder} was trained on {trained_on} with --split-rules {FIRST_SPLIT_RULES}, so that split is kept.")
    return True


def _location(dataset: str) -> str:
    return redact(storage.absolute(dataset_path(dataset) or dataset))
