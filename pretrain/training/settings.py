"""The flags of `gapsum pretrain`. This module needs no torch.

Settings hold only what the user gave, and refuse flags that contradict each other. A flag that was left out is None or
`FROM_PRESET` here, and `plan.resolve` decides its value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gapsum.commands.settings import FROM_PRESET, HelpTable, flag_of, setting
from gapsum.model.family import ModelSize
from gapsum.records import encoding_setting
from gapsum.runtime.errors import GapsumError
from gapsum.training.defaults import is_given
from gapsum.training.settings import CompileSettings
from pretrain.gaps.example import CUSTOM, Strategy
from pretrain.training.presets import pretraining_defaults, pretraining_tables


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(CompileSettings):
    """The settings of `gapsum pretrain`."""

    shards: tuple[str, ...] = setting("the folders that `gapsum shard` wrote", positional=True, may_change=True)
    preset: ModelSize = setting("the model's size, and the defaults of its objective and its training", "tiny")
    init: str | None = setting(
        "start from this PEGASUS, modern model, T5 or BART: a run, a transformers folder or a hub name",
        None,
        metavar="MODEL",
    )
    weights: tuple[float, ...] = setting(
        "each shard folder's share of the examples (default: in proportion to its size)", (), above=0, metavar="W,W,..."
    )

    strategy: Literal[Strategy, "custom", "key-phrase", "none"] = setting(
        "how gaps are chosen; custom uses the shards' --scorer, key-phrase masks a few words, and none only masks "
        "single words",
        FROM_PRESET,
        topic="Objective",
    )
    ratio: tuple[float, ...] = setting(
        "the share of sentences that become gaps, or a range to draw it from",
        FROM_PRESET,
        above=0,
        maximum=1,
        metavar="R[,R]",
    )
    gaps_like: str | None = setting(
        "make the gaps as long as the summaries in this labelled file, by the ratio or as key phrases",
        None,
        metavar="FILE",
    )
    encoding: str = encoding_setting(may_change=True)  # This is for the file of --gaps-like.
    phrase_words: int = setting("the most words in a key phrase", FROM_PRESET, minimum=1)
    kept_share: float = setting("the share of the gaps that also stay in the input", FROM_PRESET, minimum=0, maximum=1)
    score_noise: float = setting(
        "the standard deviation of the relative noise on the scores of ind-orig and ind-uniq", FROM_PRESET, minimum=0
    )
    word_mask_ratio: float = setting(
        "the share of the remaining words to mask, as in a masked language model", FROM_PRESET, minimum=0, below=1
    )
    input_tokens: int = setting("the most tokens in an input", 512, minimum=2)
    target_tokens: int = setting("the most tokens in a target", 256, minimum=2)

    snapshots: tuple[int, ...] = setting(
        "also export the models of these steps, to snapshots/step-N",
        (),
        minimum=1,
        may_change=True,
        metavar="N,N,...",
        topic="Checkpoints and metrics",
    )

    width: int | None = setting(
        "a size between or beyond the presets: the hidden size, from which the layers, the feed-forward size and the "
        "heads follow",
        None,
        minimum=32,
        topic="Model size",
    )
    layers: int | None = setting("the number of encoder layers", None, minimum=1)
    decoder_layers: int | None = setting(
        "the number of decoder layers (default: as many as the encoder's, or in a modern model a third)",
        None,
        minimum=1,
    )
    hidden: int | None = setting("the hidden size", None, minimum=2)
    feed_forward: int | None = setting("the size of the feed-forward layers", None, minimum=1)
    heads: int | None = setting("the number of attention heads", None, minimum=1)
    copy_init: bool | None = setting("initialize a new modern model so that it copies from its input", None)

    @classmethod
    def _usual_defaults(cls) -> Mapping[str, Any]:
        return pretraining_defaults()

    @classmethod
    def _help_tables(cls) -> Sequence[HelpTable]:
        return pretraining_tables()

    def _check_together(self) -> None:
        """Raise for flags that contradict each other. `resolve` checks again when every setting has its value."""
        super()._check_together()
        self._check_objective()
        if self.weights and len(self.weights) != len(self.shards):
            raise GapsumError(f"--weights has {len(self.weights)} numbers for {len(self.shards)} shard folders.")
        if self.lora and (not self.init or self.strategy == "none"):
            raise GapsumError("--lora adapts a trained model to gaps: give --init, and a --strategy other than none.")
        # A cool-down drops the snapshots that are not among its steps.
        if is_given(self.steps) and not self.cool_down_from and max(self.snapshots, default=0) > self.steps:
            raise GapsumError(f"--snapshots has step {max(self.snapshots):,}, and the run has {self.steps:,} --steps.")
        for name in ("width", "layers", "hidden", "feed_forward", "heads", "decoder_layers", "copy_init"):
            if self.init and getattr(self, name):
                raise GapsumError(f"{flag_of(name)} cannot be given with --init, which brings its own architecture.")
        if self.width and self.hidden:
            raise GapsumError("--width and --hidden both give the hidden size. Leave one out.")
        if self.copy_init and not self.preset.startswith("modern-"):
            raise GapsumError(f"--copy-init needs a modern preset, and --preset is {self.preset}.")

    def _check_objective(self) -> None:
        if is_given(self.ratio) and (len(self.ratio) not in (1, 2) or self.ratio[0] > self.ratio[-1]):
            raise GapsumError("--ratio is one number, or a range from low to high such as 0.15,0.45.")
        if self.strategy == "none" and self.word_mask_ratio == 0:
            raise GapsumError("--strategy none with --word-mask-ratio 0 leaves nothing to learn.")
        if self.strategy == "none" and not self.init and (self.decoder_layers or self.preset.startswith("modern-")):
            raise GapsumError(
                "--strategy none gives the decoder the encoder's weights, so it needs PEGASUS with equally many layers "
                "in both. Leave out --decoder-layers and any modern preset."
            )
        has_noise = is_given(self.score_noise) and self.score_noise > 0
        if has_noise and is_given(self.strategy) and not self.strategy.startswith(("ind-", CUSTOM)):
            raise GapsumError(f"--score-noise needs the scores of ind-orig or ind-uniq; {self.strategy} has none.")
