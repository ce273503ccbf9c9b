"""`gapsum pretrain`: check the settings, resolve the plan, and start the job.

torch is imported only in `PretrainJob.make_task`, on each rank.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gapsum.commands.command import Command
from gapsum.commands.settings import identity_values
from gapsum.io import formats
from gapsum.io.models.model_source import fetch_model
from gapsum.model.family import load_architecture
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.training.job import TrainingJob
from gapsum.training.reporting.progress import run_progress
from gapsum.training.resume import is_up_to_date, require_reachable_snapshots, start_identity
from gapsum.training.run import RunFolder
from gapsum.training.runner import run_job
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES
from pretrain.shards.folder import ShardFolder
from pretrain.training.costs import pretraining_costs
from pretrain.training.plan import PretrainPlan, plan_architecture, refuse_unused_flags, resolve
from pretrain.training.settings import PretrainSettings
from tokenizer.stock import require_intact_tokenizer

if TYPE_CHECKING:
    from gapsum.training.task import Task


def pretrain(settings: PretrainSettings) -> str:
    """Pretrain, or continue the run in `settings.out`. Return the folder of the finished model."""
    return run_job(plan_job(settings)).model


class PretrainJob(TrainingJob):
    """A pretraining run, with its plan and its shards."""

    def __init__(self, plan: PretrainPlan, folders: Sequence[ShardFolder]) -> None:
        self.plan, self.folders = plan, folders
        identity = identity_values(plan.settings) | start_identity(plan.settings.init)
        identity["shard_fingerprints"] = [folder.fingerprint for folder in folders]
        identity["tokenizer_fingerprint"] = folders[0].tokenizer_fingerprint
        super().__init__("pretrain", plan.settings, identity)

    def store_plan(self, run: RunFolder) -> None:
        """Store the warm-up, and on the first start also the model's architecture."""
        if "architecture" not in run.derived_values:  # Once that is stored, --init may be gone.
            architecture = plan_architecture(self.plan.settings, self.folders[0])
            run.record_derived(architecture=formats.ARCHITECTURE.dump(architecture) if architecture else None)
        run.record_derived(warmup_steps=self.plan.warmup_steps)

    def make_task(self, run: RunFolder) -> "Task":
        """Return the pretraining task, with the architecture that the run has stored."""
        from pretrain.training.task import PretrainTask

        stored = run.derived_values["architecture"]
        return PretrainTask(self.plan, self.folders, load_architecture(stored) if stored else None)


def plan_job(settings: PretrainSettings) -> PretrainJob:
    """Return the job, or raise if it cannot work or cannot continue. This changes nothing, so it is also the check."""
    # In a recipe, an earlier stage may have yet to make the shards or --init. All that can be checked without them is.
    estimate = resolve(settings, is_estimate=True)
    folders = [ShardFolder(path) for path in settings.shards]
    try:
        plan = resolve(settings)
    except MissingInputError:
        _check_shards(folders, estimate.settings.strategy)
        raise
    _check_shards(folders, plan.settings.strategy)

    job = PretrainJob(plan, folders)
    run = job.open_folder()
    require_reachable_snapshots(run, plan.settings.snapshots, plan.settings.steps)
    if not run.has_begun:
        if not settings.cool_down_from:  # A cool-down must be able to repeat the flags of the run before it.
            refuse_unused_flags(plan)
        plan_architecture(plan.settings, folders[0])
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


def _fetch(settings: PretrainSettings) -> None:
    """Download --init, unless the run has begun and no longer needs it."""
    if not RunFolder(settings.out).has_begun:
        fetch_model(settings.init, weights=True)


def _is_finished(settings: PretrainSettings) -> bool:
    """Return whether the command would find nothing to do. Raise if the finished run had other settings or shards."""
    run = RunFolder(settings.out)
    if not run.is_finished or not is_up_to_date(run, resolve(settings, is_estimate=True).settings.steps):
        return False
    plan_job(settings)
    return True


COMMAND = Command(
    settings=PretrainSettings,
    run=pretrain,
    check=plan_job,
    fetch=_fetch,
    kind="ranks",
    owns_folder=True,
    finished=_is_finished,
    progress=run_progress,
    stored=lambda out: RunFolder(out).stored_settings("pretrain"),
    costs=pretraining_costs,
)
