"""The settings of `gapsum pretrain`. Needs no torch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gapsum.commands.settings import FROM_PRESET, flag_of, setting
from gapsum.model.architecture import Architecture
from gapsum.model.family import ModelSize, architecture_class_of, architecture_of_size
from gapsum.model.resolve import resolve_model
from gapsum.records import encoding_setting
from gapsum.runtime.errors import GapsumError
from gapsum.training.settings import LORA_TRAINING, USUAL_TRAINING, TrainingSettings
from pretrain.gaps.example import CUSTOM, Strategy
from pretrain.gaps.masking import Masker, MaskingObjective
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.training.presets import PRESETS, preset_values
from tokenizer.stock import AnyTokenizer, StockTokenizer

_SIZE_SETTINGS = ("layers", "hidden", "feed_forward", "heads")
_MLM_ALONE_RATIO = 0.15
_USUAL_GAPS = {"strategy": "ind-orig", "phrase_words": 4}


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainingSettings):
    """The settings of `gapsum pretrain`."""

    shards: tuple[str, ...] = setting("folders from `gapsum shard`", positional=True, may_change=True)
    preset: ModelSize = setting("model size, objective and schedule", "tiny")
    init: str | None = setting(
        "start from this PEGASUS, modern model, T5 or BART: a run, a transformers folder or a hub name",
        None,
        metavar="MODEL",
    )
    weights: tuple[float, ...] = setting(
        "each folder's share of the examples (default: by their counts)", (), above=0, metavar="W,W,..."
    )

    strategy: Literal[Strategy, "custom", "key-phrase", "none"] = setting(
        "how gaps are chosen; custom is the shards' --scorer, key-phrase a few words, and none word masking alone",
        FROM_PRESET,
        topic="Objective",
    )
    ratio: tuple[float, ...] = setting(
        "share of sentences that become gaps, or a range to draw it from",
        FROM_PRESET,
        above=0,
        maximum=1,
        metavar="R[,R]",
    )
    gaps_like: str | None = setting(
        "labelled rows, whose summaries' length decides the ratio, or that gaps are key phrases", None, metavar="FILE"
    )
    encoding: str = encoding_setting(may_change=True)  # This is for the file of --gaps-like.
    phrase_words: int = setting("the most words in a key phrase", FROM_PRESET, minimum=1)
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

    layers: int | None = setting("the encoder's layers", None, minimum=1, topic="Model size")
    decoder_layers: int | None = setting(
        "the decoder's (default: as many, or in a modern model a third)", None, minimum=1
    )
    hidden: int | None = setting("hidden size", None, minimum=2)
    feed_forward: int | None = setting("feed-forward size", None, minimum=1)
    heads: int | None = setting("attention heads", None, minimum=1)

    @classmethod
    def _defaults_by_case(cls) -> Mapping[str, Mapping[str, Any]]:
        return {
            "": {
                **USUAL_TRAINING,
                **_USUAL_GAPS,
                "word_mask_ratio": 0.0,
                "warmup_steps": "0; with adamw, muon or --init a tenth of the steps, at most 2000",
                "validate_every": "a fifth of the steps, from 50 to 2000",
                "validation_examples": "8 batches, at most 8192",
            },
            "--init": {"learning_rate": "at most what suits that model"},
            "--lora": LORA_TRAINING,
            "--strategy none": {"word_mask_ratio": _MLM_ALONE_RATIO},
            **{
                name: preset_values(name)
                | dict(zip(_SIZE_SETTINGS, architecture_class_of(name).sizes[name], strict=True))
                for name in PRESETS
            },
            **{
                f"{name} with {optimizer}": {"learning_rate": preset_values(name, optimizer)["learning_rate"]}
                for optimizer in ("adamw", "muon")
                for name in ("tiny", "small", "base", "large")
            },
        }

    def _preset_values(self) -> Mapping[str, Any]:
        values = USUAL_TRAINING | preset_values(self.preset, None if self.optimizer is FROM_PRESET else self.optimizer)
        values |= _USUAL_GAPS | self._lora_values()
        values["word_mask_ratio"] = _MLM_ALONE_RATIO if self.strategy == "none" else 0.0
        if self.strategy is not FROM_PRESET and not self.strategy.startswith("ind-"):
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
        if self.cool_down_from:  # The others are the stable run's.
            later = range(int(self.cool_down_from.rpartition("-")[2]) + 1, self.steps + 1)
            object.__setattr__(self, "snapshots", tuple(step for step in self.snapshots if step in later))
        if self.strategy == "none" and not self.init and (self.decoder_layers or self.preset.startswith("modern-")):
            raise GapsumError(
                "--strategy none gives the decoder the encoder's weights: it needs PEGASUS, equally deep."
            )
        if self.lora and (not self.init or self.strategy == "none"):
            raise GapsumError("--lora adapts a trained model to gaps: give --init, and a --strategy other than none.")
        if max(self.snapshots, default=0) > self.steps:
            raise GapsumError(f"--snapshots has step {max(self.snapshots):,}, and the run has {self.steps:,} --steps.")
        if self.score_noise and not self.strategy.startswith(("ind-", CUSTOM)):
            raise GapsumError(f"--score-noise needs the scores of ind-orig or ind-uniq; {self.strategy} has none.")
        for name in (*_SIZE_SETTINGS, "decoder_layers"):
            if self.init and getattr(self, name):
                raise GapsumError(f"{flag_of(name)} cannot be given with --init, which brings its own architecture.")

    def _refuse_unused(self) -> None:
        """Refuse a value that the objective would ignore. A run that has stored one is not asked."""
        usual = self._preset_values()
        applies = {
            "phrase_words": self.strategy == KEY_PHRASE,
            "ratio": self.strategy not in (KEY_PHRASE, "none"),
            "kept_share": self.strategy != "none",
        }
        for name in applies:
            if not applies[name] and getattr(self, name) != usual[name]:
                raise GapsumError(f"{flag_of(name)} does not apply to --strategy {self.strategy}. Leave one out.")


def objective_of(settings: PretrainSettings) -> MaskingObjective:
    return MaskingObjective(
        strategy=settings.strategy,
        ratios=settings.ratio,
        kept_share=settings.kept_share,
        score_noise=settings.score_noise,
        word_mask_ratio=settings.word_mask_ratio,
        phrase_words=settings.phrase_words,
        input_tokens=settings.input_tokens,
        target_tokens=settings.target_tokens,
    )


def masker_of(settings: PretrainSettings, tokenizer: AnyTokenizer) -> Masker:
    marks = None
    if isinstance(tokenizer, StockTokenizer) and settings.init:
        config = resolve_model(settings.init).config
        # T5 is to learn the task under the name by which it will be asked for it.
        task = (config.get("task_specific_params") or {}).get("summarization", config)
        marks = tokenizer.marks(task.get("prefix") or "", config.get("vocab_size", tokenizer.size))
    pieces = tokenizer.pieces(range(tokenizer.size)) if settings.strategy == KEY_PHRASE else ()
    return Masker(objective_of(settings), tokenizer.word_starts(), pieces, marks)


def new_architecture(settings: PretrainSettings, rows: int) -> Architecture:
    given = [getattr(settings, name) for name in _SIZE_SETTINGS]
    shape = architecture_of_size(PRESETS[settings.preset]["size"], rows, given, settings.decoder_layers)
    positions = max(settings.input_tokens, settings.target_tokens)
    return dataclasses.replace(shape, positions=positions, shared=settings.strategy == "none")
