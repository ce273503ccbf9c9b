"""Which version of the rules divides a data set. Work that is continued keeps the one that it was begun with."""

import posixpath
from collections.abc import Sequence
from typing import Any

from cluster.jobs.submission import Submission, run_config
from finetune.data.catalog import path_of
from finetune.data.rows import ColumnSettings
from gapsum.io import storage
from gapsum.io.formats import FIRST_SPLIT_RULES, SPLIT_RULES
from gapsum.runtime.credentials import redacted
from gapsum.runtime.progress import say_once
from gapsum.training.run import FOLDS_FOLDER, RunFolder


def split_rules_of(settings: ColumnSettings) -> int:
    """Return `--split-rules`, or else the rules of the run, sweep, recipe or model that the command goes on with.

    Under other rules, a model would be tested on rows that it has trained on.
    """
    values: dict[str, Any] = vars(settings)
    if given := values.get("split_rules"):
        return given
    if not values.get("out"):
        return SPLIT_RULES
    out = storage.absolute(values["out"])
    for run in filter(None, (out, storage.join(out, FOLDS_FOLDER, "1"), values.get("cool_down_from"))):
        if rules := _rules_of_run(run):
            return rules
    datasets = _listed(values.get("dataset") or values.get("datasets"))  # A sweep has several, and several models.
    if any(_was_trained_on_first_split(model, datasets) for model in _listed(values.get("init"))):
        return FIRST_SPLIT_RULES
    return Submission.split_rules_around(out) or SPLIT_RULES


def _listed(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or []


def _rules_of_run(folder: str) -> int | None:
    return RunFolder(folder).identity["split_rules"] if "identity" in run_config(folder) else None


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
    return redacted(storage.absolute(path_of(dataset) or dataset))
