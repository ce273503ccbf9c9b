"""`gapsum pretrain`: check the settings, resolve the plan, and start the job.

torch is imported only in `PretrainJob.make_task`, on each rank.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gapsum.commands.command import Command
from gapsum.commands.config_file import FromRun
from gapsum.commands.settings import identity_values
from gapsum.io import formats
from gapsum.io.models.model_source import fetch_model
from gapsum.model.checkpoints.copies import needs_copy
from gapsum.model.family import load_architecture
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.text.rouge_words import import_stemmer_without_scipy
from gapsum.training.branching.origin import Origin, open_origin, reserve_origin
from gapsum.training.branching.record import Branch, phases_of
from gapsum.training.branching.schedule import plan_schedule
from gapsum.training.checkpoint.exporting import export_template
from gapsum.training.checkpoint.starting import copy_init, models_to_start_from, with_copy_of_init
from gapsum.training.job import TrainingJob
from gapsum.training.reporting.progress import run_progress
from gapsum.training.resume import is_up_to_date, require_reachable_snapshots, start_identity
from gapsum.training.run import RunFolder
from gapsum.training.runner import run_job
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES
from pretrain.shards.folder import ShardFolder
from pretrain.training.branching.data_position import order_start_of, plan_data_position, require_fitting_shards
from pretrain.training.branching.position_embeddings import longer_position_tables
from pretrain.training.branching.suggestion import require_same_course
from pretrain.training.budget.recommend import recommend
from pretrain.training.costs import pretraining_costs
from pretrain.training.labelled_rows import read_probe_rows, warn_of_unscored_probe
from pretrain.training.plan import PretrainPlan, plan_architecture, refuse_unused_flags, resolve, stored_architecture
from pretrain.training.repeat import repeated_values
from pretrain.training.settings import PretrainSettings
from tokenizer.stock import require_intact_tokenizer

if TYPE_CHECKING:
    from gapsum.training.task import Task


def pretrain(settings: PretrainSettings) -> str:
    """Pretrain, or continue the run in `settings.out`. Return the folder of the finished model."""
    if any(needs_copy(init, settings.out) for init in models_to_start_from(settings, "pretrain")):
        _check(settings)  # Nothing is copied for a job that cannot work.
    return run_job(_check(copy_init(settings, "pretrain"))).model


class PretrainJob(TrainingJob):
    """A pretraining run, with its plan and its shards."""

    def __init__(self, plan: PretrainPlan, folders: Sequence[ShardFolder]) -> None:
        self.plan, self.folders = plan, folders
        identity = identity_values(plan.settings) | start_identity(plan.settings.init)
        identity["shard_fingerprints"] = [folder.fingerprint for folder in folders]
        identity["tokenizer_fingerprint"] = folders[0].tokenizer_fingerprint
        super().__init__("pretrain", plan.settings, identity)

    def store_plan(self, run: RunFolder) -> None:
        """Store the warm-up and the shards' sizes, and on the first start also the model's architecture."""
        if "architecture" not in run.derived_values:  # Once that is stored, --init may be gone.
            architecture = plan_architecture(self.plan.settings, self.folders[0])
        else:  # A branch has copied its origin's, and may need more positions.
            architecture = stored_architecture(self.plan.settings, run)
        run.record_derived(architecture=formats.ARCHITECTURE.dump(architecture) if architecture else None)
        run.record_derived(warmup_steps=self.plan.warmup_steps)
        run.record_derived(shard_examples=[folder.count("train") for folder in self.folders])

    def plan_branch(self, origin: Origin) -> Branch:
        """Return the branch's schedule and the places in its corpora. `resolve` has refused what may not change."""
        return Branch(
            step=origin.step,
            schedule=plan_schedule(self.settings, origin, self.plan.warmup_steps),
            earlier_phases=phases_of(origin.run, origin.step),
            data_position=plan_data_position(origin, self.folders).dump(),
        )

    def branch_tensors(self, origin: Origin) -> Mapping[str, NDArray[np.float32]]:
        """Return longer position embeddings, if the model stores some and the branch's lengths exceed them."""
        architecture = stored_architecture(self.plan.settings, origin.run)
        return longer_position_tables(origin.checkpoint, architecture) if architecture else {}

    def make_task(self, run: RunFolder) -> "Task":
        """Return the pretraining task, with the architecture that the run has stored."""
        from pretrain.training.task import PretrainTask

        stored = run.derived_values["architecture"]
        order_start = order_start_of(run, len(self.folders))
        return PretrainTask(self.plan, self.folders, load_architecture(stored) if stored else None, order_start)


def plan_job(settings: PretrainSettings) -> PretrainJob:
    """Return the job, or raise if it cannot work or cannot continue. This changes nothing."""
    settings = with_copy_of_init(settings, "pretrain")
    # In a recipe, an earlier stage may have yet to make the shards or --init. All that can be checked without them is.
    estimate = resolve(settings, is_estimate=True)
    folders = [ShardFolder(path) for path in estimate.settings.shards]
    try:
        plan = resolve(settings)
    except MissingInputError:
        _check_shards(folders, estimate.settings.strategy)
        raise
    _check_shards(folders, plan.settings.strategy)

    job = PretrainJob(plan, folders)
    run = RunFolder(settings.out)
    if run.has_begun and run.command == job.command:
        require_same_course(run, job.identity, settings, folders)
    job.open_folder()
    require_reachable_snapshots(run, plan.settings.snapshots, plan.settings.steps)
    if run.has_begun:
        return job

    if settings._origin_checkpoint:
        origin = open_origin(settings, job.command)
        require_fitting_shards(origin, folders, are_inherited=not settings.shards)
        refuse_unused_flags(plan, origin.run.identity)
        if not stored_architecture(plan.settings, origin.run):  # transformers builds it from --init, with its limits.
            plan_architecture(plan.settings, folders[0])
    else:
        refuse_unused_flags(plan)
        plan_architecture(plan.settings, folders[0])
    return job


def _check(settings: PretrainSettings) -> PretrainJob:
    """Return the job as `plan_job` does, but also raise if the rows of --probe cannot be read."""
    try:
        job = plan_job(settings)
    except MissingInputError:  # That an earlier stage has yet to make the shards must not hide a bad file.
        read_probe_rows(resolve(settings, is_estimate=True).settings)
        raise
    run = RunFolder(settings.out)
    if is_up_to_date(run, job.settings.steps):
        warn_of_unscored_probe(job.plan.settings, run)
    else:
        read_probe_rows(job.plan.settings)
    return job


def _check_shards(folders: Sequence[ShardFolder], strategy: str) -> None:
    """Raise unless the shard folders share one intact tokenizer, and have examples with the strategy's scores."""
    for folder in folders:
        if folder.tokenizer_fingerprint != folders[0].tokenizer_fingerprint:
            raise GapsumError(
                f"{folders[0].path} and {folder.path} were made with different tokenizers. Shard both with one."
            )
        if strategy in SCORED_STRATEGIES and strategy not in folder.strategies:
            raise GapsumError(
                f"{folder.path} has scores for {', '.join(folder.strategies)}, but not for {strategy}. "
                f"Shard into a new folder with --strategies {strategy}, or choose another --strategy."
            )
        if strategy == CUSTOM and CUSTOM not in folder.strategies:
            raise GapsumError(f"{folder.path} has no custom scores. Shard into a new folder with --scorer.")
        require_intact_tokenizer(folder.tokenizer_folder, folder.tokenizer_fingerprint)
        if not folder.count("train"):
            raise GapsumError(f"{folder.path} has no training examples.")


def _run(settings: PretrainSettings) -> None:
    """Pretrain from the command line, where the probe's stemmer may be imported the quick way."""
    if settings.probe:
        import_stemmer_without_scipy()
    pretrain(settings)


def _fetch(settings: PretrainSettings) -> None:
    """Download --init, unless the run has begun and no longer needs it."""
    if not RunFolder(settings.out).has_begun:
        fetch_model(settings.init, weights=True)


def _is_finished(settings: PretrainSettings) -> bool:
    """Return whether the command would find nothing to do. Raise if the finished run had other settings or shards."""
    run = RunFolder(settings.out)
    return run.is_finished and is_up_to_date(run, plan_job(settings).settings.steps)


def _stored_settings(out: str) -> dict[str, Any]:
    """Return the settings that continue the run in `out`. A branch that never began takes its origin's anew."""
    run = RunFolder(out)
    stored = {} if run.is_branch and not run.has_begun else run.stored_settings("pretrain")
    if stored.get("probe_examples") == 0:  # It must not switch off a --probe that is given now.
        del stored["probe_examples"]
    return stored


def _write_template(settings: PretrainSettings, weight_names: Sequence[str], folder: str) -> None:
    job = PretrainJob(resolve(settings), [ShardFolder(path) for path in settings.shards])
    export_template(job, job.make_task(RunFolder(settings.out)), weight_names, folder)


COMMAND = Command(
    settings=PretrainSettings,
    run=_run,
    check=_check,
    fetch=_fetch,
    starting_models=lambda settings: models_to_start_from(settings, "pretrain"),
    write_template=_write_template,
    kind="ranks",
    owns_folder=True,
    finished=_is_finished,
    progress=run_progress,
    submitted=lambda settings: reserve_origin(settings, "pretrain"),
    stored=_stored_settings,
    from_run=FromRun("pretrain", repeated_values),
    costs=pretraining_costs,
    recommend=recommend,
)
