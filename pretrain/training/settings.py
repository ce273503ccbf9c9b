"""The flags of `gapsum pretrain`. This module needs no torch.

Settings hold only what the user gave, and refuse flags that contradict each other. A flag that was left out is None or
`FROM_PRESET` here, and `plan.resolve` decides its value.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gapsum.commands.settings import FROM_PRESET, HelpTable, find_setting, flag_of, setting
from gapsum.labelled.rows import column_setting
from gapsum.model.family import ModelSize
from gapsum.model.prompt import prompt_setting
from gapsum.records import encoding_setting
from gapsum.runtime.errors import GapsumError
from gapsum.text.language import language_setting
from gapsum.training.defaults import is_given
from gapsum.training.settings import CompileSettings
from pretrain.gaps.example import CUSTOM, Strategy
from pretrain.training.presets import pretraining_defaults, pretraining_tables

_TRAINING_DEFAULTS = ("seed", "stop_on_blow_up", "log_every", "save_every", "save_minutes", "keep_checkpoints")
# These defaults are the same under every preset. `resolve` applies them, since a branch takes its origin's values for
# the flags that are left out, and so must be able to tell those from flags that are given their default.
PLAIN_DEFAULTS: dict[str, Any] = {
    "preset": "tiny",
    "input_tokens": 512,
    "target_tokens": 256,
    **{name: find_setting(CompileSettings, name).default for name in _TRAINING_DEFAULTS},
}


def _left_to_plan(name: str, topic: str | None = None) -> Any:
    """Declare a setting of the training loop again, with its default left to `resolve`."""
    rules = dataclasses.replace(find_setting(CompileSettings, name).rules, topic=topic)
    return setting(default=FROM_PRESET, **vars(rules))


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(CompileSettings):
    """The settings of `gapsum pretrain`."""

    shards: tuple[str, ...] = setting(
        "the folders that `gapsum shard` wrote; a branch may leave them out", (), positional=True, may_change=True
    )
    preset: ModelSize = setting("the model's size, and the defaults of its objective and its training", FROM_PRESET)
    init: str | None = setting(
        "start from this encoder-decoder or decoder-only model: a run, a transformers folder or a hub name",
        None,
        metavar="MODEL",
    )
    branch_from: str | None = setting(
        "go on from RUN/checkpoints/step-N in a new run, with that run's weights, optimizer state and settings; flags "
        "may change the shards, their weights, the objective, the lengths, the batch size and the schedule",
        None,
        metavar="CHECKPOINT",
    )
    seed: int = _left_to_plan("seed")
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
    phrase_words: int = setting("the most words in a key phrase", FROM_PRESET, minimum=1)
    kept_share: float = setting("the share of the gaps that also stay in the input", FROM_PRESET, minimum=0, maximum=1)
    score_noise: float = setting(
        "the standard deviation of the relative noise on the scores of ind-orig and ind-uniq", FROM_PRESET, minimum=0
    )
    word_mask_ratio: float = setting(
        "the share of the remaining words to mask, as in a masked language model", FROM_PRESET, minimum=0, below=1
    )
    gap_marks: int = setting(
        "how many gap marks the saved model gets before a document that it is to summarize", FROM_PRESET, minimum=0
    )
    prompt: str | None = prompt_setting()
    input_tokens: int = setting("the most tokens in an input", FROM_PRESET, minimum=2)
    target_tokens: int = setting("the most tokens in a target", FROM_PRESET, minimum=2)
    language: str | None = language_setting(
        "the language that the model stores, and that the probe is scored in (default: that of the first SHARDS)"
    )

    stop_on_blow_up: bool = _left_to_plan("stop_on_blow_up", topic="Optimizer")

    probe: str | None = setting(
        "at each validation, log ROUGE and bits per byte on the first rows of this labelled file, or of a folder's "
        "validation split",
        None,
        may_change=True,
        metavar="FILE",
        topic="Validation and test",
    )
    probe_examples: int | None = setting(
        "the most rows that --probe scores; 0 switches it off (default: from 8 to 256, by the run's size)",
        None,
        minimum=0,
        may_change=True,
    )

    # These three are for the files of --probe and --gaps-like.
    document_field: str | None = column_setting("documents", may_change=True, topic="Columns")
    summary_field: str | None = column_setting("reference summaries", may_change=True)
    encoding: str = encoding_setting(may_change=True)

    snapshots: tuple[int, ...] = setting(
        "also export the models of these steps, to snapshots/step-N",
        (),
        minimum=1,
        may_change=True,
        metavar="N,N,...",
        topic="Checkpoints and metrics",
    )
    log_every: int = _left_to_plan("log_every")
    save_every: int = _left_to_plan("save_every")
    save_minutes: float = _left_to_plan("save_minutes")
    keep_checkpoints: int = _left_to_plan("keep_checkpoints")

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
    copy_init: bool | None = setting(
        "initialize a new modern model so that it copies from its input (default: below a hidden size of 256)", None
    )

    @classmethod
    def _usual_defaults(cls) -> Mapping[str, Any]:
        return PLAIN_DEFAULTS | pretraining_defaults()

    @classmethod
    def _help_tables(cls) -> Sequence[HelpTable]:
        return pretraining_tables()

    def _check_together(self) -> None:
        """Raise for flags that contradict each other. `resolve` checks again when every setting has its value."""
        super()._check_together()
        is_branch = self._origin_checkpoint is not None  # It has yet to take its other settings from its origin.
        if not self.shards and not is_branch:
            raise GapsumError("SHARDS must be given. See --help.")
        self._check_objective()
        self._check_labelled_files()
        if self.weights and self.shards and len(self.weights) != len(self.shards):
            raise GapsumError(f"--weights has {len(self.weights)} numbers for {len(self.shards)} shard folders.")
        if self.lora and not is_branch and (not self.init or self.strategy == "none"):
            raise GapsumError("--lora adapts a trained model to gaps: give --init, and a --strategy other than none.")
        # A branch drops the snapshots that are not among its steps, and so does --steps 0.
        if is_given(self.steps) and not is_branch and max(self.snapshots, default=0) > self.steps > 0:
            raise GapsumError(f"--snapshots has step {max(self.snapshots):,}, and the run has {self.steps:,} --steps.")
        for name in ("width", "layers", "hidden", "feed_forward", "heads", "decoder_layers", "copy_init"):
            if self.init and getattr(self, name):
                raise GapsumError(f"{flag_of(name)} cannot be given with --init, which brings its own architecture.")
        if self.width and self.hidden:
            raise GapsumError("--width and --hidden both give the hidden size. Leave one out.")
        if self.copy_init and is_given(self.preset) and not self._is_modern:
            raise GapsumError(f"--copy-init needs a modern preset, and --preset is {self.preset}.")

    @property
    def _is_modern(self) -> bool:
        return is_given(self.preset) and self.preset.startswith("modern-")

    def _check_labelled_files(self) -> None:
        if self._origin_checkpoint and FROM_PRESET in vars(self).values():  # It may yet inherit a --probe.
            return
        if self.probe_examples and self.probe is None:
            raise GapsumError("--probe-examples needs --probe FILE. Give both, or neither.")
        if self.probe and self.probe_examples != 0 and self.strategy == "none":
            raise GapsumError("--probe scores summaries, and --strategy none trains no decoder. Leave one out.")
        for name in ("document_field", "summary_field"):
            if getattr(self, name) and self.probe is None and self.gaps_like is None:
                raise GapsumError(f"{flag_of(name)} is for the file of --probe or --gaps-like. Give one, or drop it.")

    def _check_objective(self) -> None:
        if is_given(self.ratio) and (len(self.ratio) not in (1, 2) or self.ratio[0] > self.ratio[-1]):
            raise GapsumError("--ratio is one number, or a range from low to high such as 0.15,0.45.")
        if self.strategy == "none" and self.word_mask_ratio == 0:
            raise GapsumError("--strategy none with --word-mask-ratio 0 leaves nothing to learn.")
        if self.strategy == "none" and is_given(self.gap_marks) and self.gap_marks:
            raise GapsumError("With --strategy none, the model never sees a gap mark. Give --gap-marks 0.")
        if self.strategy == "none" and not self.init and (self.decoder_layers or self._is_modern):
            raise GapsumError(
                "--strategy none gives the decoder the encoder's weights, so it needs PEGASUS with equally many layers "
                "in both. Leave out --decoder-layers and any modern preset."
            )
        has_noise = is_given(self.score_noise) and self.score_noise > 0
        if has_noise and is_given(self.strategy) and not self.strategy.startswith(("ind-", CUSTOM)):
            raise GapsumError(f"--score-noise needs the scores of ind-orig or ind-uniq; {self.strategy} has none.")
