"""Gives `finetune` and `calibrate` their settings from `--config RUN/config.json`. Needs no torch."""

import functools
from collections.abc import Mapping
from typing import Any

from finetune.training.plan import resolve
from finetune.training.settings import SupervisedSettings
from gapsum.commands.config_file import RunConfig
from gapsum.training import repeat
from gapsum.training.run import RunFolder, fold_folder


def repeated_values(settings: type[SupervisedSettings], run: RunConfig, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a repeat of a run, a sweep's cell or a fold takes beside these flags."""
    resolve_for_run = resolver(run)
    stored = repeat.stored_values(run, settings, resolve_for_run)
    values = repeat.values_beside_flags(stored, flags, settings, resolve_for_run)
    if values.get("fold") == 0:  # This is the last run of --folds. Each fold fits the defaults to its own rows.
        values = repeat.without_defaults(stored, settings, resolve_for_run) | _shared_with_folds(run, values)
        del values["fold"]
    if values.get("keep_weights") in ("none", "best"):  # A cell or a fold is repeated for its weights.
        del values["keep_weights"]
    if "epochs" in flags:
        values.pop("steps", None)
    return values


def _shared_with_folds(run: RunConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those values that the first fold had too. They were not fitted to the rows, even if they look so."""
    first_fold = RunFolder(fold_folder(run.folder, 1)).settings if run.folder else {}
    return {name: value for name, value in values.items() if first_fold.get(name) == value}


def resolver(run: RunConfig) -> repeat.Resolve:
    """Return `resolve` for as many examples as the run had, so that its data set need not be prepared."""
    dataset = run.contents.get("derived", {}).get("dataset", {})
    return functools.partial(resolve, train_examples=dataset.get("train_examples", 0))
