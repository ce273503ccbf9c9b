"""`gapsum pretrain`: the checks that need no torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gapsum.commands.command import Command, imported_later
from gapsum.commands.fetch import fetch_model
from gapsum.commands.settings import deciding_values
from gapsum.io import formats
from gapsum.io.model_source import local_folder
from gapsum.model.architecture import Architecture
from gapsum.model.family import stored_shape
from gapsum.runtime.errors import GapsumError
from gapsum.training.job import TrainingJob
from gapsum.training.run import RunFolder, start_identity
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES
from pretrain.shards.folder import ShardFolder
from pretrain.training.settings import PretrainSettings, new_architecture, start_architecture
from tokenizer.tokenizer import Tokenizer, require_intact

if TYPE_CHECKING:
    from gapsum.training.task import Task


def pretrain(settings: PretrainSettings) -> str:
    """Pretrain, or continue the run in `settings.out`. Returns the folder of the finished model."""
    return _checked_job(settings).run().model


def _checked_job(settings: PretrainSettings) -> TrainingJob:
    folders = [ShardFolder(path) for path in settings.shards]
    _check_shards(settings, folders)
    identity = deciding_values(settings) | {
        **start_identity(settings.init),
        "shard_fingerprints": [folder.fingerprint for folder in folders],
        "tokenizer_fingerprint": folders[0].tokenizer_fingerprint,
    }

    def make_task(run: RunFolder) -> "Task":
        from pretrain.training.task import PretrainTask

        shape = run.derived("architecture", lambda: formats.ARCHITECTURE.dump(architecture(settings, folders[0])))
        return PretrainTask(settings, folders, stored_shape(shape), run)

    job = TrainingJob("pretrain", settings, identity, make_task)
    run = job.checked_folder()
    run.require_reachable(settings.snapshots, settings.steps)
    if not run.has_begun:
        architecture(settings, folders[0])
    return job


def _check_shards(settings: PretrainSettings, folders: Sequence[ShardFolder]) -> None:
    for folder in folders:
        if folder.tokenizer_fingerprint != folders[0].tokenizer_fingerprint:
            raise GapsumError(
                f"{folders[0].path} and {folder.path} were made with different tokenizers. Shard both with one."
            )
        if settings.strategy in SCORED_STRATEGIES and settings.strategy not in folder.strategies:
            raise GapsumError(
                f"{folder.path} has scores for {', '.join(folder.strategies)}, but not for {settings.strategy}. "
                f"Shard into a new folder with --strategies {settings.strategy}, or choose another --strategy."
            )
        if settings.strategy == CUSTOM and CUSTOM not in folder.strategies:
            raise GapsumError(f"{folder.path} has no custom scores. Shard into a new folder with --scorer.")
        require_intact(folder.tokenizer_folder, folder.tokenizer_fingerprint)
        if not folder.count("train"):
            raise GapsumError(f"{folder.path} has no training examples.")


def architecture(settings: PretrainSettings, shards: ShardFolder) -> Architecture:
    tokenizer = Tokenizer.load(shards.tokenizer_folder)
    if settings.init is None:
        return new_architecture(settings, tokenizer.size)
    folder = local_folder(settings.init, weights=False)
    shape = start_architecture(settings.init)
    if Tokenizer.load(folder).fingerprint != tokenizer.fingerprint:
        raise GapsumError(
            f"{shards.path} was made with another tokenizer than that of {settings.init}. "
            f"Shard again with `--tokenizer {settings.init}`."
        )
    if settings.strategy == "none" and not shape.shared:
        raise GapsumError(
            f"--strategy none trains no decoder, so that of {settings.init} would no longer fit its encoder. "
            "Give --word-mask-ratio beside a strategy, or leave out --init."
        )
    if shape.rows < tokenizer.size:
        raise GapsumError(
            f"{settings.init} has {shape.rows:,} embedding rows, but its tokenizer has {tokenizer.size:,} ids."
        )
    return shape.with_positions(settings.input_tokens, settings.target_tokens)


def _fetch(settings: PretrainSettings) -> None:
    if not RunFolder(settings.out).has_begun:  # Afterwards its start may be gone.
        fetch_model(settings.init, weights=True)


def _is_finished(settings: PretrainSettings) -> bool:
    return RunFolder(settings.out).is_finished(settings.steps) and bool(_checked_job(settings))


COMMAND = Command(
    PretrainSettings,
    pretrain,
    check=_checked_job,
    fetch=_fetch,
    kind="ranks",
    owns_folder=True,
    finished=_is_finished,
    stored=lambda out: RunFolder(out).stored_settings("pretrain"),
    costs=imported_later("pretrain.costs", "pretraining_costs"),
)
