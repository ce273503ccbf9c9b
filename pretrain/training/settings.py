"""The settings of `gapsum pretrain`. Needs no torch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gapsum.commands.settings import FROM_PRESET, flag_of, setting
from gapsum.io.model_source import local_folder, read_config
from gapsum.model.architecture import Architecture
from gapsum.model.family import architecture_with, family_of
from gapsum.model.pegasus.architecture import SIZES
from gapsum.runtime.errors import GapsumError
from gapsum.training.settings import TrainingSettings
from pretrain.gaps.example import CUSTOM, Strategy
from pretrain.gaps.masking import Objective
from pretrain.training.presets import ADAMW_RATES, PRESETS

_SIZE_SETTINGS = ("layers", "hidden", "feed_forward", "heads")
_MLM_ALONE_RATIO = 0.15


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainingSettings):
    """The settings of `gapsum pretrain`."""

    shards: tuple[str, ...] = setting("folders from `gapsum shard`", positional=True, may_change=True)
    preset: Literal["tiny", "small", "base", "large", "mixed"] = setting("model size, objective and schedule", "tiny")
    init: str | None = setting(
        "start from this PEGASUS: a run, a transformers folder or a hub name", None, metavar="MODEL"
    )
    weights: tuple[float, ...] = setting(
        "each folder's share of the examples (default: by their counts)", (), above=0, metavar="W,W,..."
    )

    strategy: Literal[Strategy, "custom", "none"] = setting(
        "how gap sentences are chosen; custom is the shards' --scorer, and none is word masking alone",
        "ind-orig",
        topic="Objective",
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
    word_mask_ratio: float = setting("share of the other words to mask (MLM)", FROM_PRESET, minimum=0, below=1)
    input_tokens: int = setting("longest input", 512, minimum=2)
    target_tokens: int = setting("longest target", 256, minimum=2)

    snapshots: tuple[int, ...] = setting(
        "also export the models of these steps, to snapshots/step-N",
        (),
        minimum=1,
        may_change=True,
        metavar="N,N,...",
        topic="Checkpoints and metrics",
    )

    layers: int | None = setting("layers on each side", None, minimum=1, topic="Model size")
    hidden: int | None = setting("hidden size", None, minimum=2)
    feed_forward: int | None = setting("feed-forward size", None, minimum=1)
    heads: int | None = setting("attention heads", None, minimum=1)

    @classmethod
    def _defaults_by_case(cls) -> Mapping[str, Mapping[str, Any]]:
        return {
            "": {
                "word_mask_ratio": 0.0,
                "warmup_steps": "0; with adamw or --init a tenth of the steps, at most 2000",
                "validate_every": "a fifth of the steps, from 50 to 2000",
                "validation_examples": "8 batches, at most 8192",
            },
            "--strategy none": {"word_mask_ratio": _MLM_ALONE_RATIO},
            **{name: it | dict(zip(_SIZE_SETTINGS, SIZES[name], strict=True)) for name, it in PRESETS.items()},
            **{f"{name} with adamw": {"learning_rate": ADAMW_RATES[it["size"]]} for name, it in PRESETS.items()},
        }

    def _preset_values(self) -> Mapping[str, Any]:
        values = dict(PRESETS[self.preset])
        values["word_mask_ratio"] = _MLM_ALONE_RATIO if self.strategy == "none" else 0.0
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
    kind = architecture_with(name := PRESETS[settings.preset]["size"])
    layers, hidden, width, heads = (
        getattr(settings, n) or size for n, size in zip(_SIZE_SETTINGS, kind.sizes[name], strict=True)
    )
    positions = max(settings.input_tokens, settings.target_tokens)
    shape = kind.symmetric(rows, layers, hidden, width, heads, positions)
    return dataclasses.replace(shape, shared=settings.strategy == "none")


def start_architecture(init: str) -> Architecture:
    config = read_config(local_folder(init, weights=False), init)
    if shape := family_of(config).shape_of(config, init):
        return shape
    raise GapsumError(f"{init} is a '{config.get('model_type')}' model, and a PEGASUS model is needed here.")
