"""`gapsum finetune`: the checks and the preparation that need no torch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from cluster.jobs.submit import submit_command
from finetune.data.dataset import check_dataset, fetch_dataset, load_dataset
from finetune.data.split_rules import resolve_split_rules
from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.settings import fetch_checker
from finetune.models.bertsum.presets import is_pretrained
from finetune.training.bertsum_start import vocabulary_source
from finetune.training.cross_validation import fold_settings, fold_stages, like_first_fold, require_tested_folds
from finetune.training.few_shot import settled
from finetune.training.score_text import format_test_scores
from finetune.training.settings import FinetuneOptions, FinetuneSettings
from finetune.training.splits import Splits, dataset_of
from finetune.training.start import keep_start, plan_start
from gapsum.commands.command import Command, arguments_for, imported_later
from gapsum.commands.fetch import fetch_model
from gapsum.commands.settings import deciding_values
from gapsum.io.formats import FIRST_SPLIT_RULES
from gapsum.io.model_source import canonical_path
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import say
from gapsum.training.distributed.launch import rank_from_environment, started_by_gapsum
from gapsum.training.job import TrainingJob
from gapsum.training.progress import run_progress
from gapsum.training.resume import is_up_to_date, require_continuable, start_identity
from gapsum.training.run import RunFolder
from gapsum.training.stored_settings import with_stored_values

if TYPE_CHECKING:
    from gapsum.training.task import Task

__all__ = ["COMMAND", "FinetuneOptions", "FinetuneSettings", "finetune"]


def finetune(settings: FinetuneSettings) -> dict[str, Any]:
    """Fine-tune, or continue the run in `settings.out`.

    Returns the test scores as `gapsum evaluate --json` prints them; nothing if there is no test split, or if the
    run was only submitted.
    """
    return train(settings, imported_later("finetune.training.task", "FinetuneTask"))


def train(settings: FinetuneSettings, task: Callable[[Any, Splits, RunFolder], "Task"]) -> dict[str, Any]:
    """As `finetune`, for any command whose settings extend its own."""
    if settings.on != "local":
        line = arguments_for(type(settings), settings._given() | {"on": "local", "profile": None})
        submit_command(settings.on, [settings._command, *line], settings.profile)
        return {}
    check(settings)
    for fold in fold_settings(settings):
        if not is_finished(fold):
            if (place := rank_from_environment()) and place.size > 1:
                raise GapsumError("--folds starts each fold's ranks itself. Run it as one process, with --processes.")
            say(f"Fold {fold.fold} of {fold.folds}")
            finetune(fold)
    settings = settled(like_first_fold(settings)._with(fold=settings.fold or 0) if settings.folds else settings)
    splits = Splits(dataset_of(settings), settings)

    def prepare(run: RunFolder) -> None:
        keep_start(settings, splits, run)
        splits.describe(run)

    identity = _identity(settings) | {"dataset_fingerprint": splits.dataset.fingerprint}
    if settings.fold == 0:
        require_tested_folds(settings, identity)
    make_task = functools.partial(task, settings, splits)
    job = TrainingJob(
        settings._command, settings, identity, make_task, prepare, settings.keep_weights, settings.patience
    )
    return job.run().test_scores


def _identity(settings: FinetuneSettings) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    # Here validation chooses the result.
    deciding = ("validate_every", "validation_examples")
    start = start_identity(settings.init) | {"tokenizer": settings.tokenizer and canonical_path(settings.tokenizer)}
    start["split_rules"] = resolve_split_rules(settings)
    if settings.folds:  # The folds' scores would not hold for a longer run.
        start |= {"fold": settings.fold or None, "steps": settings.steps}
    return deciding_values(settings) | {name: values[name] for name in deciding} | start


def check(settings: FinetuneSettings) -> None:
    settings._require_extras()
    run = RunFolder(settings.out)
    try:
        check_dataset(settings.dataset, settings)
    except MissingInputError:  # An earlier stage may have hours of work before it makes the data.
        with contextlib.suppress(MissingInputError):
            if not run.has_begun:
                plan_start(settings)
        raise
    require_continuable(run, settings._command, _identity(settled(settings) if run.has_begun else settings))
    if not run.has_begun:
        if (
            not settings.cool_down_from and resolve_split_rules(settings) != FIRST_SPLIT_RULES
        ):  # Or it joins earlier work.
            settings._refuse_unused()
        plan_start(with_stored_values(settings)._following_start())
    if settings._needs_checker and not run.is_finished:
        checker_kind(settings.checker)


def fetch(settings: FinetuneSettings) -> None:
    fetch_dataset(settings.dataset, settings)
    if settings._needs_checker:
        fetch_checker(settings.checker)
    if RunFolder(settings.out).has_begun:  # Its start may be gone.
        return
    if settings.system == "seq2seq":
        fetch_model(settings.init or settings.tokenizer, weights=settings.init is not None)
    else:
        fetch_model(vocabulary_source(settings), weights=is_pretrained(settings.system))


def is_finished(settings: FinetuneSettings) -> bool:
    run = RunFolder(settings.out)
    if not run.has_begun or not is_up_to_date(run, (settings := settled(settings)).steps, settings.patience):
        return False
    fingerprint = load_dataset(settings.dataset, settings).fingerprint
    require_continuable(run, settings._command, _identity(settings) | {"dataset_fingerprint": fingerprint})
    return True


def print_scores(settings: FinetuneSettings, scores: Mapping[str, Any]) -> None:
    place = rank_from_environment()
    if scores and (place is None or place.rank == 0) and not started_by_gapsum():
        print(format_test_scores(RunFolder(settings.out)), end="")


COMMAND = Command(
    FinetuneSettings,
    lambda settings: print_scores(settings, finetune(settings)),
    check=check,
    fetch=fetch,
    kind="ranks",
    owns_folder=True,
    finished=is_finished,
    stages=fold_stages,
    progress=run_progress,
    stored=lambda out: RunFolder(out).stored_settings("finetune"),
    costs=imported_later("finetune.costs", "finetuning_costs"),
)
