"""`gapsum finetune` and `gapsum calibrate`: check the settings, resolve the plan, and start the job.

The command line enters at `_train_and_print`, and Python callers at `finetune` and `calibrate`. All three call
`_train_or_submit`. torch is imported only in `FinetuneJob.make_task`, on each rank.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cluster.jobs.submit import submit_command
from finetune.data.dataset import check_dataset, fetch_dataset, load_dataset
from finetune.data.split_rules import resolve_split_rules
from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.settings import fetch_checker
from finetune.models.bertsum.presets import has_pretrained_encoder
from finetune.training.costs import calibration_costs, finetuning_costs
from finetune.training.cross_validation import fold_settings, fold_stages, require_tested_folds
from finetune.training.plan import RunPlan, refuse_unused_flags, resolve, run_identity, store_plan
from finetune.training.repeat import repeated_values
from finetune.training.score_text import format_test_scores
from finetune.training.settings import CalibrateSettings, FinetuneSettings, SupervisedSettings
from finetune.training.splits import Splits
from finetune.training.start import ModelStart, bertsum_vocabulary_source, plan_start, store_start
from finetune.training.winner.contest import end_cell
from gapsum.commands.command import Command, settings_to_arguments
from gapsum.commands.config_file import FromRun
from gapsum.io.formats import FIRST_SPLIT_RULES
from gapsum.io.models.model_source import fetch_model
from gapsum.model.resolve import ModelKind
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import say, warn
from gapsum.training.checkpoint.exporting import export_template
from gapsum.training.checkpoint.starting import copy_init, models_to_start_from, with_copy_of_init
from gapsum.training.defaults import is_given
from gapsum.training.distributed.launch import rank_from_environment, started_by_gapsum
from gapsum.training.job import TrainingJob
from gapsum.training.reporting.progress import run_progress
from gapsum.training.resume import is_up_to_date, require_continuable
from gapsum.training.run import RunFolder
from gapsum.training.runner import run_job

if TYPE_CHECKING:
    from gapsum.training.task import Task

# A check must not prepare the data set, which can take hours, and nothing that it checks depends on the data's size.
_ASSUMED_EXAMPLES = 100


def finetune(settings: FinetuneSettings) -> dict[str, Any]:
    """Fine-tune, or continue the run in `settings.out`.

    Return the test scores as `gapsum evaluate --json` prints them. They are empty if there is no test split, or if the
    run was only submitted.
    """
    return _train_or_submit(settings)


def calibrate(settings: CalibrateSettings) -> dict[str, Any]:
    """Calibrate, or continue the run in `settings.out`. Return the test scores, as `finetune` does."""
    return _train_or_submit(settings)


def _train_or_submit(settings: SupervisedSettings) -> dict[str, Any]:
    """Train on this machine and return the test scores, or hand the command to the scheduler that `--on` names."""
    if settings.on != "local":
        on_the_cluster = dataclasses.replace(settings, on="local", profile=None)
        submit_command(settings.on, [settings._command, *settings_to_arguments(on_the_cluster)], settings.profile)
        return {}
    check(settings)
    settings = copy_init(settings, settings._command)
    _train_folds(settings)  # Without --folds there are none.

    plan = resolve(settings)
    if settings.epochs and is_given(settings.steps) and settings.steps != plan.settings.steps:
        warn(f"--epochs {settings.epochs:g} takes the place of --steps {settings.steps:,}.")
    job = FinetuneJob(plan)
    if plan.fold == 0:
        require_tested_folds(plan, job.identity)
    try:
        return run_job(job).test_scores
    finally:
        rank_info = rank_from_environment()
        if _is_competing(settings) and (rank_info is None or rank_info.rank == 0):
            end_cell(settings.out)


def _is_competing(settings: SupervisedSettings) -> bool:
    """Return whether the run writes its model only to offer it to its sweep."""
    return isinstance(settings, FinetuneSettings) and settings.keep_weights == "best"


def _train_folds(settings: SupervisedSettings) -> None:
    """Train and test each fold of `--folds` that is not finished."""
    for fold in fold_settings(settings):
        if is_finished(fold):
            continue
        rank_info = rank_from_environment()
        if rank_info and rank_info.size > 1:
            raise GapsumError("--folds starts each fold's ranks itself. Run it as one process, with --processes.")
        say(f"Fold {fold.fold} of {fold.folds}")
        _train_or_submit(fold)


class FinetuneJob(TrainingJob):
    """A fine-tuning or calibration run, with its plan and its examples."""

    def __init__(self, plan: RunPlan) -> None:
        self.plan, self.splits = plan, Splits(plan)
        settings = plan.settings
        identity = run_identity(plan) | {"dataset_fingerprint": self.splits.dataset.fingerprint}
        keep_weights = "model" if _is_competing(settings) else settings.keep_weights
        super().__init__(settings._command, settings, identity, keep_weights, settings.patience)

    def store_plan(self, run: RunFolder) -> None:
        """Store the plan's derived values and the starting model's description, and record the data set's splits."""
        store_plan(self.plan, run)
        store_start(self.plan, self.splits, run)
        self.splits.announce_and_record(run, ModelStart.of_run(run).decoding.language)

    def make_task(self, run: RunFolder) -> "Task":
        """Return the task for the run's kind of model. Each is imported only if needed, since that is slow."""
        start = ModelStart.of_run(run)
        if isinstance(self.plan.settings, CalibrateSettings):
            from finetune.training.tasks.calibration import CalibrationTask

            return CalibrationTask(self.plan, start, self.splits, run)
        if start.kind.is_bertsum:
            from finetune.training.tasks.bertsum import AbstractiveBertsumTask, ExtractiveBertsumTask

            if start.kind is ModelKind.BERTSUM_EXTRACTOR:
                return ExtractiveBertsumTask(self.plan, start, self.splits, run)
            return AbstractiveBertsumTask(self.plan, start, self.splits, run)
        from finetune.training.tasks.seq2seq import Seq2SeqTask

        return Seq2SeqTask(self.plan, start, self.splits, run)


def _write_template(settings: SupervisedSettings, weight_names: Sequence[str], folder: str) -> None:
    job = FinetuneJob(resolve(settings))
    export_template(job, job.make_task(RunFolder(settings.out)), weight_names, folder)


# What schedulers ask before they queue a job


def check(settings: SupervisedSettings) -> None:
    """Raise if the run cannot work or cannot continue. This changes nothing."""
    settings._require_extras()
    settings = with_copy_of_init(settings, settings._command)
    run, estimate = RunFolder(settings.out), _estimate(settings)
    try:
        check_dataset(settings.dataset, settings)
    except MissingInputError:  # An earlier stage may have hours of work before it makes the data, so check the model.
        with contextlib.suppress(MissingInputError):
            if not run.has_begun:
                plan_start(estimate)
        raise

    if run.has_begun:
        plan = resolve(settings)
        require_continuable(run, settings._command, run_identity(plan))
    else:
        require_continuable(run, settings._command, run_identity(estimate))
        # A run that joins earlier work must be able to repeat that work's flags.
        joins_earlier_work = settings.cool_down_from or resolve_split_rules(settings) == FIRST_SPLIT_RULES
        if not joins_earlier_work:
            refuse_unused_flags(settings)
        plan_start(estimate)
        plan = resolve(settings, train_examples=_ASSUMED_EXAMPLES)
    if plan.checker and not run.is_finished:
        checker_kind(plan.checker)


def _estimate(settings: SupervisedSettings) -> RunPlan:
    """Return a plan for which no file is read."""
    return resolve(settings, train_examples=_ASSUMED_EXAMPLES, is_estimate=True)


def fetch(settings: SupervisedSettings) -> None:
    """Download the data set, the fact checker and the starting model, as far as the run needs them."""
    fetch_dataset(settings.dataset, settings)
    if settings._needs_checker:
        fetch_checker(settings.checker)
    # A run that has begun no longer needs its starting model, unless it is extended and writes more candidates.
    if RunFolder(settings.out).has_begun and not isinstance(settings, CalibrateSettings):
        return
    plan = _estimate(settings)
    if plan.model.system == "seq2seq":
        fetch_model(settings.init or plan.model.tokenizer, weights=settings.init is not None)
    else:
        fetch_model(bertsum_vocabulary_source(plan), weights=has_pretrained_encoder(plan.model.system))


def is_finished(settings: SupervisedSettings) -> bool:
    """Return whether the command would find nothing to do. Raise if the finished run had other settings or data."""
    run = RunFolder(settings.out)
    if not run.has_begun:
        return False
    plan = resolve(with_copy_of_init(settings, settings._command))
    if not is_up_to_date(run, plan.settings.steps, settings.patience):
        return False
    fingerprint = load_dataset(settings.dataset, settings).fingerprint
    require_continuable(run, settings._command, run_identity(plan) | {"dataset_fingerprint": fingerprint})
    return True


# The command line


def _train_and_print(settings: SupervisedSettings) -> None:
    """Train, and print the test scores in one process only: the launcher, or else the first rank."""
    scores = _train_or_submit(settings)
    rank_info = rank_from_environment()
    if scores and (rank_info is None or rank_info.rank == 0) and not started_by_gapsum():
        print(format_test_scores(RunFolder(settings.out)), end="")


COMMAND: Command[Any] = Command(
    settings=FinetuneSettings,
    run=_train_and_print,
    check=check,
    fetch=fetch,
    starting_models=lambda settings: models_to_start_from(settings, settings._command),
    write_template=_write_template,
    kind="ranks",
    owns_folder=True,
    finished=is_finished,
    stages=lambda settings, record: fold_stages(with_copy_of_init(settings, "finetune"), record),
    progress=run_progress,
    stored=lambda out: RunFolder(out).stored_settings("finetune"),
    from_run=FromRun("finetune", functools.partial(repeated_values, FinetuneSettings)),
    costs=finetuning_costs,
)
CALIBRATE = dataclasses.replace(
    COMMAND,
    settings=CalibrateSettings,
    stages=None,
    stored=lambda out: RunFolder(out).stored_settings("calibrate"),
    from_run=FromRun("calibrate", functools.partial(repeated_values, CalibrateSettings)),
    costs=calibration_costs,
)
