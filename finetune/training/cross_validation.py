"""`--folds`: a run for each fold in RUN/folds/N, and then RUN itself, which trains on all rows."""

from collections.abc import Mapping
from typing import Any

from cluster.jobs.stage import Stage
from finetune.data.split_rules import resolve_split_rules
from finetune.training.settings import FinetuneSettings
from gapsum.commands.command import arguments_for
from gapsum.io import storage
from gapsum.io.folder import require_same
from gapsum.runtime.errors import GapsumError
from gapsum.training.resume import require_same_start_model
from gapsum.training.run import FOLDS_FOLDER, RunFolder
from gapsum.training.stored_settings import with_values_of

# All but the first may follow from the number of examples.
_OWN_TO_EACH = ("fold", "steps", "batch_size", "learning_rate")


def fold_folder(run: str, fold: int) -> str:
    return storage.join(run, FOLDS_FOLDER, str(fold))


def like_first_fold(settings: FinetuneSettings) -> FinetuneSettings:
    """Fill what is left to the defaults from the first fold, so that all folds agree even if the defaults change."""
    if not settings.folds or settings.fold:
        return settings
    return with_values_of(RunFolder(fold_folder(settings.out, 1)), settings, excepted=_OWN_TO_EACH)


def fold_settings(settings: FinetuneSettings) -> list[FinetuneSettings]:
    """Of the runs that the whole command makes before its own."""
    if not settings.folds or settings.fold is not None:
        return []
    shared = {"keep_weights": "none", "split_rules": resolve_split_rules(settings)}
    folds, settings = range(1, settings.folds + 1), like_first_fold(settings)
    return [settings._with(out=fold_folder(settings.out, fold), fold=fold, **shared) for fold in folds]


def fold_stages(settings: FinetuneSettings, record: bool) -> list[Stage]:
    """For a scheduler, which may run the folds side by side."""

    def line(run: FinetuneSettings) -> tuple[str, ...]:
        return ("finetune", *arguments_for(FinetuneSettings, run._given()))

    if not (folds := [Stage(f"fold-{run.fold}", line(run), family="folds") for run in fold_settings(settings)]):
        return []
    return [*folds, Stage("all-rows", line(settings._with(fold=0)), tuple(stage.name for stage in folds))]


def require_tested_folds(settings: FinetuneSettings, identity: Mapping[str, Any]) -> None:
    """The data or the start may have changed while the jobs were queued."""
    shared = {name: value for name, value in identity.items() if name not in _OWN_TO_EACH}
    for fold in range(1, (settings.folds or 0) + 1):
        run = RunFolder(fold_folder(settings.out, fold))
        if not run.is_finished:
            raise GapsumError(f"{run.path} is not finished. Give the whole command, without --fold.")
        require_same(run.path, run.identity, shared)
        require_same_start_model(run)
