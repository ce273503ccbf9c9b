"""Implements `--folds`: a run for each fold in RUN/folds/N, and then RUN itself, which trains on all rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cluster.jobs.stage import Stage
from finetune.data.split_rules import resolve_split_rules
from finetune.training.plan import PER_FOLD_SETTINGS, RunPlan, with_values_of_first_fold
from finetune.training.settings import FinetuneSettings, SupervisedSettings
from gapsum.commands.command import settings_to_arguments
from gapsum.io.folder import require_same_settings
from gapsum.runtime.errors import GapsumError
from gapsum.training.resume import require_same_start_model
from gapsum.training.run import RunFolder, fold_folder


def fold_settings(settings: SupervisedSettings) -> list[FinetuneSettings]:
    """Return the settings of each fold's run. There are none without `--folds`, or if `--fold` names a single run."""
    if not isinstance(settings, FinetuneSettings) or not settings.folds or settings.fold is not None:
        return []
    shared = dataclasses.replace(
        with_values_of_first_fold(settings), keep_weights="none", split_rules=resolve_split_rules(settings)
    )
    folds = range(1, settings.folds + 1)
    return [dataclasses.replace(shared, out=fold_folder(settings.out, fold), fold=fold) for fold in folds]


def fold_stages(settings: FinetuneSettings, record: bool) -> list[Stage]:
    """Return the stages for a scheduler: the folds, which may run side by side, and then the run on all rows."""
    folds = [
        Stage(f"fold-{fold.fold}", ("finetune", *settings_to_arguments(fold)), family="folds")
        for fold in fold_settings(settings)
    ]
    if not folds:
        return []
    all_rows = dataclasses.replace(settings, fold=0)
    return [
        *folds,
        Stage("all-rows", ("finetune", *settings_to_arguments(all_rows)), tuple(fold.name for fold in folds)),
    ]


def require_tested_folds(plan: RunPlan, identity: Mapping[str, Any]) -> None:
    """Raise unless all folds have finished with this identity. The data or --init may change while jobs are queued."""
    shared = {name: value for name, value in identity.items() if name not in PER_FOLD_SETTINGS}
    for fold in range(1, (plan.folds or 0) + 1):
        run = RunFolder(fold_folder(plan.settings.out, fold))
        if not run.is_finished:
            raise GapsumError(f"{run.path} is not finished. Give the whole command, without --fold.")
        require_same_settings(run.path, run.identity, shared)
        require_same_start_model(run)
