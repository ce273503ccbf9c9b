"""The flags of `gapsum finetune` and `gapsum calibrate`, in groups that they and `gapsum sweep` share.

Settings hold only what the user gave, and refuse flags that contradict each other. A flag that was left out is None or
`FROM_PRESET` here, and `plan.resolve` decides its value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from cluster.jobs.placement import Placement
from finetune.data.dataset import SplitSettings
from finetune.data.in_memory import rows_to_cached_dataset
from finetune.evaluation.support.settings import SUPPORT_THRESHOLD, CheckerSettings
from finetune.models.bertsum.presets import SystemName, has_pretrained_encoder, is_extractive
from finetune.models.settings import CandidateSettings, DecodingSettings, GenerationSettings
from finetune.training import presets
from finetune.training.presets import FEW_SHOT
from gapsum.commands.settings import FROM_PRESET, HelpTable, Settings, flag_of, setting
from gapsum.labelled.catalog import find_known_dataset
from gapsum.model.family import ModelSize
from gapsum.runtime.errors import GapsumError
from gapsum.training.defaults import is_given
from gapsum.training.settings import CompileSettings, TrainingSettings

_SELECT_BY_HELP = "the validation score that chooses the best checkpoint"


@dataclass(frozen=True, kw_only=True)
class SupervisedOptions(CheckerSettings, GenerationSettings, SplitSettings, TrainingSettings):
    """The flags of all training on labelled examples: fine-tuning, sweeps and calibration."""

    epochs: float | None = setting(
        "the number of passes over the training examples, in place of --steps", None, above=0, may_change=True
    )
    label_smoothing: float = setting(
        "the share of each label's probability that is spread over all tokens", 0.1, minimum=0, below=1
    )

    select_by: Literal["loss", "rouge"] = setting(_SELECT_BY_HELP, "loss", topic="Validation and test")
    best_checkpoints: int = setting("test this many best checkpoints, and average their scores", FROM_PRESET, minimum=1)
    limited_recall: bool = setting("score the test by recall, with outputs cut to the reference's length", FROM_PRESET)
    cut: bool = setting(
        "in the test, cut a long document off at --input-tokens, and do not select sentences from all of it",
        FROM_PRESET,
    )
    patience: int = setting(
        "stop after this many validations without a new best; 0 never stops early", 5, minimum=0, may_change=True
    )
    cap_validation: bool = setting("validate on no more examples than are trained on, for a fair few-shot score", False)
    test_examples: int | None = setting(
        "test on a fixed sample of this many examples (default: the whole test split)", None, minimum=0
    )

    keep_weights: Literal["all", "model", "none"] = setting(
        "what the finished run keeps: its checkpoints and its model, the model alone, or neither",
        "all",
        may_change=True,
        topic="Checkpoints and metrics",
    )

    support: bool = setting(
        "also score the test summaries' support: how well their documents back them up", False, topic="Support"
    )
    clean_references: bool = setting("leave out training examples whose document does not support the reference", False)
    min_support: float = setting(
        "the support, from 0 to 1, that a reference needs with --clean-references",
        SUPPORT_THRESHOLD,
        minimum=0,
        maximum=1,
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Settings):
    """The flags that say which model is built. Calibration lacks them, since it keeps the model that it is given."""

    system: SystemName = setting(
        "the kind of summarizer: seq2seq is PEGASUS, T5, BART or a decoder-only model, as --init decides, "
        "and the others are BERTSUM's",
        "seq2seq",
    )
    preset: Literal[ModelSize, "few-shot"] = setting(
        "few-shot fits training and lengths to a small data set; the others are the sizes of a model from scratch, "
        "and tiny and modern-tiny also train briefly enough for a laptop",
        FROM_PRESET,
    )
    decoder_layers: int | None = setting(
        "the number of decoder layers; with --init, only this many of its layers are kept", None, minimum=1
    )
    tokenizer: str | None = setting(
        "the tokenizer of a model from scratch (default: one that is trained on the documents)", None, metavar="DIR"
    )

    sentence_layers: int | None = setting(
        "the layers over an extractor's sentence vectors (default: 2)", None, minimum=1, maximum=3, topic="BERTSUM"
    )
    interval_segments: bool = setting("give odd and even sentences different segment embeddings", True)
    decoder_learning_rate: float | None = setting(
        "the peak learning rate of the decoder; --learning-rate is the encoder's "
        f"(default: {presets.DECODER_LEARNING_RATES['adamw']}, "
        f"or {presets.DECODER_LEARNING_RATES['adafactor']} with adafactor)",
        None,
        minimum=0,
    )
    decoder_warmup_steps: int | None = setting(
        "the decoder's warm-up steps (default: half the encoder's)", None, minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(ModelOptions, DecodingSettings, SupervisedOptions, CompileSettings):
    """The flags of `gapsum finetune` that a sweep has too, and passes on to its cells."""

    folds: int | None = setting(
        "cross-validate with this many folds, so that every row is scored once, and then train on all rows",
        None,
        minimum=2,
        metavar="K",
    )

    @classmethod
    def _usual_defaults(cls) -> Mapping[str, Any]:
        return {**super()._usual_defaults(), **presets.finetuning_defaults()}

    @classmethod
    def _help_tables(cls) -> Sequence[HelpTable]:
        return presets.finetuning_tables()


@dataclass(frozen=True, kw_only=True)
class SupervisedSettings(Placement, SupervisedOptions):
    """The flags of one run, of either `gapsum finetune` or `gapsum calibrate`."""

    _command: ClassVar[str]

    dataset: str = setting(
        "a known data set's name, NAME=PATH for its authors' files, a file, or a folder of splits",
        positional=True,
        may_change=True,
        convert=rows_to_cached_dataset,
    )
    init: str | None = setting(
        "the model to start from: a run, a transformers folder or a hub name (default: train from scratch)",
        None,
        metavar="MODEL",
    )
    examples: int | None = setting(
        "train on a seeded sample of this many examples; 0 only tests (default: all)", None, minimum=0
    )
    score_validation: bool = setting(
        "also summarize and score the validation examples with the best checkpoint, as a sweep does to compare models",
        False,
        may_change=True,
        topic="Validation and test",
    )
    compare_examples: int | None = setting(
        "likewise score this many validation examples, which no other flag changes; a sweep picks its winner by them",
        None,
        minimum=1,
        may_change=True,
    )

    @property
    def _needs_checker(self) -> bool:
        """Return whether the run checks any summary against its document."""
        return self.support or self.clean_references

    def _check_together(self) -> None:
        super()._check_together()
        self._refuse_unused_checker(self._needs_checker, "--support or --clean-references")
        if self.min_support != SUPPORT_THRESHOLD and not self.clean_references:
            raise GapsumError("--min-support decides what --clean-references leaves out. Give that too.")


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(SupervisedSettings, FinetuneOptions):
    """The settings of `gapsum finetune`."""

    _command = "finetune"

    fold: int | None = setting(
        "with --folds, run only fold N; 0 trains the final model on all rows",
        None,
        minimum=0,
        topic="Validation and test",
    )
    keep_weights: Literal["all", "model", "best", "none"] = setting(  # type: ignore[assignment]
        "what the finished run keeps: its checkpoints and its model, the model alone, or neither; "
        "with best, a sweep's cell gives the model to the sweep if it is the best so far",
        "all",
        may_change=True,
        topic="Checkpoints and metrics",
    )

    def _check_together(self) -> None:
        super()._check_together()
        self._check_system()
        self._check_folds()
        if self.init and self.tokenizer:
            raise GapsumError("--tokenizer cannot be given with --init, which brings its own.")
        if self.lora and self.decoder_layers:
            raise GapsumError("--decoder-layers does not go with --lora, whose adapter must fit the whole model.")
        if self.lora and not self.init:
            raise GapsumError("--lora adapts a trained model. Name one with --init.")
        if self.preset == FEW_SHOT and not self.init:
            raise GapsumError("--preset few-shot tunes a trained model. Name one with --init.")

    def _check_system(self) -> None:
        """Raise for a flag that does not apply to the `--system`."""
        self._refuse_unused_decoding_flags(is_extractive(self.system), f"--system {self.system}")
        unused = {}
        if self.system == "seq2seq":
            unused["no_interval_segments"] = not self.interval_segments
        else:
            unused["lora"] = self.lora is not None
            unused["chunk_tokens"] = bool(self.chunk_tokens)
            unused["gap_marks"] = bool(self.gap_marks)
            unused["prompt"] = self.prompt is not None
            unused["decoder_layers"] = self.decoder_layers is not None
            unused["preset"] = is_given(self.preset) and self.preset.startswith(("modern-", FEW_SHOT))
        if not is_extractive(self.system):
            unused["sentence_layers"] = self.sentence_layers is not None
        if self.system == "seq2seq" or is_extractive(self.system):
            unused["decoder_learning_rate"] = self.decoder_learning_rate is not None
            unused["decoder_warmup_steps"] = self.decoder_warmup_steps is not None
        if has_pretrained_encoder(self.system):
            unused["tokenizer"] = self.tokenizer is not None
        for name, is_present in unused.items():
            if is_present:
                raise GapsumError(f"{flag_of(name)} does not apply to --system {self.system}.")
        if self.system == "bertsum-ext-abs" and self.init is None:
            raise GapsumError("bertsum-ext-abs needs a run of bertsum-ext as --init.")

    def _check_folds(self) -> None:
        """Raise for a `--fold` that does not exist, and for flags that cross-validation cannot follow."""
        if self.fold is not None and (not self.folds or self.fold > self.folds):
            raise GapsumError(f"--fold {self.fold} needs --folds with at least that many.")
        if not self.folds:
            return
        if known := find_known_dataset(self.dataset):
            raise GapsumError(f"--folds would mix the splits of {known.name}. Give a file of your own rows.")
        for name in ("test_size", "validation_size", "test_examples", "cool_down_from"):
            if getattr(self, name) is not None:
                raise GapsumError(f"{flag_of(name)} does not go with --folds, which trains and tests on all rows.")


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(CandidateSettings, SupervisedSettings):
    """The settings of `gapsum calibrate`. It has no `--compile`, since batches of candidates have no fixed shape."""

    _command = "calibrate"

    init: str = setting("the fine-tuned model: a run, a transformers folder or a hub name", metavar="MODEL")
    rank_by: Literal["rouge", "support", "both"] = setting(
        "the score that ranks the candidates; both takes the mean of a candidate's two ranks", "rouge"
    )

    candidates: int = setting(
        "the number of summaries to rank for each document", 16, minimum=2, maximum=256, topic="Candidates"
    )
    candidates_dir: str | None = setting(
        "where the candidates are kept; runs with the same folder share them (default: in --out)",
        None,
        metavar="DIR",
        may_change=True,
    )

    rouge_mix: Literal["mean", "harmonic"] = setting(
        "rank by the mean of ROUGE-1, -2 and -Lsum, or by the harmonic mean of ROUGE-1 and -2",
        "mean",
        topic="Objective",
    )
    rank_alpha: float | None = setting(
        "a candidate's score is its log probability divided by its length to this power; none takes the length penalty "
        "of the model's search",
        FROM_PRESET,
        minimum=0,
    )
    rank_scale: float | None = setting(
        "the factor by which each score is multiplied (default: from the references' mean length)", None, above=0
    )
    rank_margin: float = setting(
        "the margin by which two candidates' scores must differ, for each place between them", 0.001, minimum=0
    )
    rank_weight: float = setting("the weight of the ranking loss", FROM_PRESET, above=0)
    reference_weight: float = setting("the weight of the reference's cross-entropy", 0.1, minimum=0)

    select_by: Literal["loss", "rouge"] = setting(_SELECT_BY_HELP, "rouge", topic="Validation and test")

    @classmethod
    def _usual_defaults(cls) -> Mapping[str, Any]:
        return {**super()._usual_defaults(), **presets.calibration_defaults()}

    @classmethod
    def _help_tables(cls) -> Sequence[HelpTable]:
        return presets.calibration_tables()

    @property
    def _needs_checker(self) -> bool:
        return super()._needs_checker or self.rank_by != "rouge"

    def _check_together(self) -> None:
        super()._check_together()
        if self.rank_by == "support" and self.rouge_mix != "mean":
            raise GapsumError("--rouge-mix does not apply to --rank-by support.")
