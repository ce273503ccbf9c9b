"""`gapsum pretrain`: its settings, and the checks that need no torch."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gapsum.commands.command import Command, imported_later
from gapsum.commands.settings import FROM_PRESET, deciding_values, flag_of, setting
from gapsum.io.model_source import local_folder, read_config
from gapsum.model.pegasus.architecture import SIZES, Architecture
from gapsum.runtime.errors import GapsumError
from gapsum.training.job import TrainingJob
from gapsum.training.run import RunFolder, start_identity
from gapsum.training.settings import TrainingSettings
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES, Strategy
from pretrain.gaps.masking import Objective
from pretrain.shards.folder import ShardFolder
from pretrain.training.presets import ADAMW_RATES, PRESETS
from tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gapsum.training.task import Task

_SIZE_SETTINGS = ("layers", "hidden", "feed_forward", "heads")


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainingSettings):
    shards: tuple[str, ...] = setting("folders from `gapsum shard`", positional=True, may_change=True)
    preset: Literal["tiny", "small", "base", "large", "mixed"] = setting("model size, objective and schedule", "tiny")
    init: str | None = setting(
        "start from this PEGASUS: a run, a transformers folder or a hub name", None, metavar="MODEL"
    )
    weights: tuple[float, ...] = setting(
        "each folder's share of the examples (default: by their counts)", (), above=0, metavar="W,W,..."
    )

    strategy: Literal[Strategy, "custom", "none"] = setting(
        "how gap sentences are chosen; custom is the shards' --scorer, and none is word masking alone", "ind-orig"
    )
    ratio: tuple[float, ...] = setting(
        "share of sentences that become gaps, or a range to draw it from",
        FROM_PRESET,
        above=0,
        maximum=1,
        metavar="R[,R]",
    )
    kept_share: float = setting("share of the gaps that also stay in the input", FROM_PRESET, minimum=0, maximum=1)
    score_noise: float = setting("standard deviation of the relative noise on Ind scores", FROM_PRESET, minimum=0)
    word_mask_ratio: float = setting(
        "share of the other words to mask (MLM); the paper's 0.15 is the default for --strategy none",
        FROM_PRESET,
        minimum=0,
        below=1,
    )
    input_tokens: int = setting("longest input", 512, minimum=2)
    target_tokens: int = setting("longest target", 256, minimum=2)

    snapshots: tuple[int, ...] = setting(
        "also export the models of these steps, to snapshots/step-N", (), minimum=1, may_change=True, metavar="N,N,..."
    )

    layers: int | None = setting("layers on each side, in place of the preset's", None, minimum=1)
    hidden: int | None = setting("hidden size, in place of the preset's", None, minimum=2)
    feed_forward: int | None = setting("feed-forward size, in place of the preset's", None, minimum=1)
    heads: int | None = setting("attention heads, in place of the preset's", None, minimum=1)

    def _preset_values(self) -> Mapping[str, Any]:
        values: dict[str, Any] = PRESETS[self.preset] | {"word_mask_ratio": 0.15 if self.strategy == "none" else 0.0}
        if self.optimizer == "adamw":
            values["learning_rate"] = ADAMW_RATES[values["size"]]
        if not self.strategy.startswith("ind-"):
            values["score_noise"] = 0.0
        return values

    def _check_together(self) -> None:
        super()._check_together()
        if len(self.ratio) not in (1, 2) or self.ratio[0] > self.ratio[-1]:
            raise GapsumError("--ratio is one number, or a range from low to high such as 0.15,0.45.")
        if self.weights and len(self.weights) != len(self.shards):
            raise GapsumError(f"--weights has {len(self.weights)} numbers for {len(self.shards)} shard folders.")
        if self.strategy == "none" and not self.word_mask_ratio:
            raise GapsumError("--strategy none with --word-mask-ratio 0 leaves nothing to learn.")
        if max(self.snapshots, default=0) > self.steps:
            raise GapsumError(f"--snapshots has step {max(self.snapshots):,}, and the run has {self.steps:,} --steps.")
        if self.score_noise and not self.strategy.startswith(("ind-", CUSTOM)):
            raise GapsumError(f"--score-noise needs the scores of ind-orig or ind-uniq; {self.strategy} has none.")
        for name in _SIZE_SETTINGS:
            if self.init and getattr(self, name):
                raise GapsumError(f"{flag_of(name)} cannot be given with --init, which brings its own architecture.")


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

        shape = run.derived("architecture", lambda: dataclasses.asdict(architecture(settings, folders[0])))
        return PretrainTask(settings, folders, Architecture(**shape), run)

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
        if not folder.count("train"):
            raise GapsumError(f"{folder.path} has no training examples.")


def objective_of(settings: PretrainSettings) -> Objective:
    return Objective(
        strategy=settings.strategy,
        ratios=settings.ratio,
        kept_share=settings.kept_share,
        score_noise=settings.score_noise,
        word_mask_ratio=settings.word_mask_ratio,
        input_tokens=settings.input_tokens,
        target_tokens=settings.target_tokens,
    )


def new_architecture(settings: PretrainSettings, rows: int) -> Architecture:
    preset = SIZES[PRESETS[settings.preset]["size"]]
    layers, hidden, width, heads = (
        getattr(settings, n) or size for n, size in zip(_SIZE_SETTINGS, preset, strict=True)
    )
    positions = max(settings.input_tokens, settings.target_tokens)
    shape = Architecture.symmetric(rows, layers, hidden, width, heads, positions)
    return dataclasses.replace(shape, shared=settings.strategy == "none")


def architecture(settings: PretrainSettings, shards: ShardFolder) -> Architecture:
    tokenizer = Tokenizer.load(shards.tokenizer_folder)
    if settings.init is None:
        return new_architecture(settings, tokenizer.size)
    folder = local_folder(settings.init, weights=False)
    shape = Architecture.from_config(read_config(folder, settings.init), settings.init)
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
    return dataclasses.replace(shape, positions=max(shape.positions, settings.input_tokens, settings.target_tokens))


def _is_finished(settings: PretrainSettings) -> bool:
    return RunFolder(settings.out).is_finished(settings.steps) and bool(_checked_job(settings))


COMMAND = Command(
    PretrainSettings,
    pretrain,
    check=_checked_job,
    kind="ranks",
    owns_folder=True,
    finished=_is_finished,
    costs=imported_later("pretrain.costs", "pretraining_costs"),
)
