"""`gapsum pretrain`: the checks that need no torch."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gapsum.commands.command import Command, imported_later
from gapsum.commands.fetch import fetch_model
from gapsum.commands.settings import deciding_values
from gapsum.io import formats
from gapsum.model.architecture import Architecture
from gapsum.model.family import load_architecture
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.job import TrainingJob
from gapsum.training.progress import run_progress
from gapsum.training.resume import is_up_to_date, require_reachable_snapshots, start_identity
from gapsum.training.run import RunFolder
from gapsum.training.stored_settings import with_stored_values
from gapsum.training.trained_start import max_default_learning_rate
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES
from pretrain.shards.folder import ShardFolder
from pretrain.training.like_summaries import with_gaps_like_summaries
from pretrain.training.settings import PretrainSettings, new_architecture
from tokenizer.stock import StockTokenizer, load_tokenizer, require_intact_tokenizer

if TYPE_CHECKING:
    from gapsum.training.task import Task


def pretrain(settings: PretrainSettings) -> str:
    """Pretrain, or continue the run in `settings.out`. Returns the folder of the finished model."""
    return _checked_job(settings).run().model


def _checked_job(settings: PretrainSettings) -> TrainingJob:
    settings = with_stored_values(with_gaps_like_summaries(settings))
    folders = [ShardFolder(path) for path in settings.shards]
    _check_shards(settings, folders)
    if settings.init and not settings.lora and "learning_rate" in settings._left_open:
        suited_rate = min(settings.learning_rate, max_default_learning_rate(settings.init, settings.optimizer))
        settings = settings._with(learning_rate=suited_rate)
    identity = deciding_values(settings) | {
        **start_identity(settings.init),
        "shard_fingerprints": [folder.fingerprint for folder in folders],
        "tokenizer_fingerprint": folders[0].tokenizer_fingerprint,
    }

    def make_task(run: RunFolder) -> "Task":
        from pretrain.training.task import PretrainTask

        def stored() -> dict[str, Any] | None:
            shape = architecture(settings, folders[0])
            return formats.ARCHITECTURE.dump(shape) if shape else None

        shape = run.derived("architecture", stored)
        return PretrainTask(settings, folders, load_architecture(shape) if shape else None, run)

    job = TrainingJob("pretrain", settings, identity, make_task)
    run = job.checked_folder()
    require_reachable_snapshots(run, settings.snapshots, settings.steps)
    if not run.has_begun:
        if not settings.cool_down_from:
            settings._refuse_unused()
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
        require_intact_tokenizer(folder.tokenizer_folder, folder.tokenizer_fingerprint)
        if not folder.count("train"):
            raise GapsumError(f"{folder.path} has no training examples.")


def architecture(settings: PretrainSettings, shards: ShardFolder) -> Architecture | None:
    """Return the sizes of the model to train, or None if transformers builds it. Raise if --init does not suit."""
    tokenizer = load_tokenizer(shards.tokenizer_folder)
    if settings.init is None:
        if isinstance(tokenizer, StockTokenizer):
            raise GapsumError(
                f"{shards.path} is in the ids of a T5, a BART or the like. Give that model as --init, "
                "or for a new model shard with a vocabulary from `gapsum tokenizer train`."
            )
        return new_architecture(settings, tokenizer.size)
    init = resolve_model(settings.init)
    init.require_trainable_encoder_decoder()
    shape = init.architecture
    if load_tokenizer(settings.init, shards.language).fingerprint != tokenizer.fingerprint:
        raise GapsumError(
            f"{shards.path} was made with another tokenizer than that of {settings.init}. "
            f"Shard again with `--tokenizer {settings.init}`."
        )
    if shape is None:
        if settings.word_mask_ratio:
            raise GapsumError(f"Word masking needs a PEGASUS or a modern model, and {settings.init} is neither.")
        limit = init.config.get("max_position_embeddings", math.inf)
        if max(settings.input_tokens, settings.target_tokens) > limit:
            raise GapsumError(f"{settings.init} has {limit} positions. Give no more --input-tokens or --target-tokens.")
        return None
    if settings.strategy == "none" and not shape.shared:
        raise GapsumError(
            f"--strategy none trains no decoder, so that of {settings.init} would no longer fit its encoder. "
            "Give --word-mask-ratio beside a strategy, or leave out --init."
        )
    if shape.vocab_size < tokenizer.size:
        raise GapsumError(
            f"{settings.init} has {shape.vocab_size:,} embedding rows, but its tokenizer has {tokenizer.size:,} ids."
        )
    return shape.with_positions(settings.input_tokens, settings.target_tokens)


def _fetch(settings: PretrainSettings) -> None:
    if not RunFolder(settings.out).has_begun:  # Afterwards its start may be gone.
        fetch_model(settings.init, weights=True)


def _is_finished(settings: PretrainSettings) -> bool:
    return is_up_to_date(RunFolder(settings.out), settings.steps) and bool(_checked_job(settings))


COMMAND = Command(
    PretrainSettings,
    pretrain,
    check=_checked_job,
    fetch=_fetch,
    kind="ranks",
    owns_folder=True,
    finished=_is_finished,
    progress=run_progress,
    stored=lambda out: RunFolder(out).stored_settings("pretrain"),
    costs=imported_later("pretrain.costs", "pretraining_costs"),
)
