"""The settings of `gapsum finetune`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from cluster.jobs.placement import Placement
from finetune.data.catalog import find_known_dataset
from finetune.data.dataset import SplitSettings
from finetune.data.in_memory import rows_to_cached_dataset
from finetune.evaluation.support.settings import SUPPORT_THRESHOLD, CheckerSettings
from finetune.models.bertsum.presets import DEFAULT_ENCODER, SystemName, is_pretrained, preset_of, training_values
from finetune.models.settings import DecodingSettings
from finetune.training.presets import FEW_SHOT, defaults_by_case, preset_values
from gapsum.commands.settings import FROM_PRESET, flag_of, setting
from gapsum.model.family import ModelSize
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.settings import USUAL_TRAINING, TrainingSettings
from gapsum.training.trained_start import max_default_learning_rate

# A rate of more than this many times the highest default was meant for Adafactor.
_MOST_PLAUSIBLE_FACTOR = 30


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(CheckerSettings, DecodingSettings, SplitSettings, TrainingSettings):
    """What a sweep passes on to its cells."""

    system: SystemName = setting(
        "seq2seq is PEGASUS, T5 or BART, as --init decides; the others are BERTSUM's", "seq2seq"
    )
    preset: Literal[ModelSize, "few-shot"] = setting(
        "few-shot suits training and lengths to the data; the others are sizes of a model from nothing, "
        "of which tiny and modern-tiny also bring a schedule for a laptop",
        FROM_PRESET,
    )
    epochs: float | None = setting(
        "passes over the training examples, in place of --steps", None, above=0, may_change=True
    )
    folds: int | None = setting(
        "cross-validate, so that every row is scored once, and then train on all rows", None, minimum=2, metavar="K"
    )
    decoder_layers: int | None = setting("the decoder's depth; of --init, so many layers are kept", None, minimum=1)
    tokenizer: str | None = setting(
        "the vocabulary of a model from nothing (default: one trained on the documents)", None, metavar="DIR"
    )
    label_smoothing: float = setting("share of each label's probability that is spread evenly", 0.1, minimum=0, below=1)
    select_by: Literal["loss", "rouge"] = setting(
        "what makes a checkpoint the best, on validation", "loss", topic="Validation and test"
    )
    best_checkpoints: int = setting("test scores are the mean over this many best checkpoints", FROM_PRESET, minimum=1)
    limited_recall: bool = setting("test by recall, with outputs cut to the reference's length", FROM_PRESET)
    cut: bool = setting("test on the beginning of a long document, and not on sentences from all of it", FROM_PRESET)
    patience: int = setting(
        "stop after this many validations without a new best; 0 never stops", 5, minimum=0, may_change=True
    )
    cap_validation: bool = setting("validate on no more examples than are trained on, for true few-shot", False)
    test_examples: int | None = setting("score a fixed sample of the test split (default: all of it)", None, minimum=0)
    keep_weights: Literal["all", "model", "none"] = setting(
        "what stays at the end: checkpoints and model, the model alone, or neither",
        "all",
        may_change=True,
        topic="Checkpoints and metrics",
    )

    support: bool = setting("also check the test summaries against their documents", False, topic="Support")
    clean_references: bool = setting("leave out the training references that their documents do not support", False)
    min_support: float = setting("what --clean-references asks of a reference", SUPPORT_THRESHOLD, minimum=0, maximum=1)

    sentence_layers: int | None = setting(
        "layers over an extractor's sentences (default: 2)", None, minimum=1, maximum=3, topic="BERTSUM"
    )
    interval_segments: bool = setting("BERTSUM marks odd and even sentences", True)
    decoder_learning_rate: float | None = setting(
        "the highest rate of BERTSUM's decoder; --learning-rate is its encoder's (default: 0.001)", None, minimum=0
    )
    decoder_warmup_steps: int | None = setting("the decoder's warm-up (default: half the encoder's)", None, minimum=0)

    @classmethod
    def _defaults_by_case(cls) -> Mapping[str, Mapping[str, Any]]:
        return defaults_by_case()


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(Placement, FinetuneOptions):
    """The settings of `gapsum finetune`."""

    _command = "finetune"

    dataset: str = setting(
        "a known name, NAME=PATH for its authors' files, a file, or a folder of splits",
        positional=True,
        may_change=True,
        convert=rows_to_cached_dataset,
    )
    init: str | None = setting(
        "a run, a transformers folder or a hub name (default: from nothing)", None, metavar="MODEL"
    )
    examples: int | None = setting(
        "train on a seeded sample of this many; 0 only tests (default: all)", None, minimum=0
    )
    fold: int | None = setting(
        "one job of --folds, as schedulers get it; 0 is the last", None, minimum=0, topic="Validation and test"
    )

    def _preset_values(self) -> Mapping[str, Any]:
        known, few = find_known_dataset(self.dataset), self.examples is not None
        preset = self._usual_preset() if self.preset is FROM_PRESET else self.preset
        optimizer = self._usual_optimizer(preset) if self.optimizer is FROM_PRESET else self.optimizer
        if self.system == "seq2seq":
            values = preset_values(known, preset, few=few, pretrained=self.init is not None, optimizer=optimizer)
        else:
            values = training_values(self.system, tiny=preset == "tiny", few=few, adafactor=optimizer == "adafactor")
            values = USUAL_TRAINING | values | {"optimizer": optimizer}
        testing = {"limited_recall": bool(known and known.limited_recall), "cut": known is not None}
        return values | self._lora_values() | testing | {"preset": preset}

    @property
    def _needs_checker(self) -> bool:
        return self.support or self.clean_references

    def _usual_preset(self) -> str:
        """Folds have no validation that would end the 2,000 steps of `base`."""
        return FEW_SHOT if self.folds and self.init and self.system == "seq2seq" else "base"

    def _usual_optimizer(self, preset: str) -> str:
        if self.system != "seq2seq":
            return "adamw"
        return "muon" if self.init is None and preset.startswith("modern-") else "adafactor"

    def _following_start(self) -> Self:
        """A model fine-tunes best with the optimizer that trained it. This reads files, which parsing must not."""
        if "optimizer" not in self._left_open or self.system != "seq2seq" or self.init is None or self.lora:
            return self
        optimizer = resolve_model(self.init).last_optimizer or self.optimizer
        if optimizer == "adamw" and "learning_rate" not in self._left_open:
            suited_rate = max_default_learning_rate(self.init, optimizer)
            if self.learning_rate > _MOST_PLAUSIBLE_FACTOR * suited_rate:
                raise GapsumError(
                    f"{self.init} was trained with AdamW, for which --learning-rate {self.learning_rate:g} is far "
                    f"above the usual {suited_rate:g}. Name the --optimizer that this rate is meant for."
                )
        return self._with(optimizer=optimizer)

    def _highest_default_rate(self) -> float:
        """Return what the weights of --init can bear. This reads files too."""
        if self.system != "seq2seq" or self.init is None or self.lora:
            return math.inf
        return max_default_learning_rate(self.init, self.optimizer)

    def _check_together(self) -> None:
        super()._check_together()
        self._check_system()
        if self.init and self.tokenizer:
            raise GapsumError("--tokenizer cannot be given with --init, which brings its own.")
        if self.lora and self.decoder_layers:
            raise GapsumError("--decoder-layers does not go with --lora, whose adapter must fit the whole model.")
        if self.lora and not self.init:
            raise GapsumError("--lora adapts a trained model. Name one with --init.")
        if self.preset == FEW_SHOT and not self.init:
            raise GapsumError("--preset few-shot tunes a trained model. Name one with --init.")
        self._check_folds()
        self._refuse_unused_checker(self._needs_checker, "--support or --clean-references")
        if self.min_support != SUPPORT_THRESHOLD and not self.clean_references:
            raise GapsumError("--min-support decides what --clean-references leaves out. Give that too.")
        if self.examples == 0:
            object.__setattr__(self, "steps", 0)

    def _refuse_unused(self) -> None:
        """Refuse a value that the run would ignore. A run that has stored one is not asked."""
        usual = {field.name: field.default for field in dataclasses.fields(self)} | dict(self._preset_values())
        unused: dict[str, str] = {}
        if self.folds:
            choosing = ("select_by", "best_checkpoints", "cap_validation")
            unused |= dict.fromkeys(choosing, "--folds, which validates nothing")
        if self.system != "seq2seq" and preset_of(self.system).extracts:
            unused["label_smoothing"] = f"--system {self.system}"
        if self.windows and self.cut:
            unused["cut"] = "--windows, which reads all of a document"
        for name, case in unused.items():
            if getattr(self, name) != usual[name]:
                raise GapsumError(f"{flag_of(name)} does not apply to {case}. Leave one out.")

    def _check_folds(self) -> None:
        if self.fold is not None and self.fold > (self.folds or -1):
            raise GapsumError(f"--fold {self.fold} needs --folds with at least that many.")
        if not self.folds:
            return
        if known := find_known_dataset(self.dataset):
            raise GapsumError(f"--folds would mix the splits of {known.name}. Give a file of your own rows.")
        for name in ("test_size", "validation_size", "test_examples", "cool_down_from"):
            if getattr(self, name) is not None:
                raise GapsumError(f"{flag_of(name)} does not go with --folds, which trains and tests on all rows.")

    def _check_system(self) -> None:
        is_bertsum = self.system != "seq2seq"
        extracts = is_bertsum and preset_of(self.system).extracts
        self._refuse_unused_decoding_flags(extracts, f"--system {self.system}")
        for name, given, applies in (
            ("sentence_layers", self.sentence_layers is not None, extracts),
            ("no_interval_segments", not self.interval_segments, is_bertsum),
            ("decoder_learning_rate", self.decoder_learning_rate is not None, is_bertsum and not extracts),
            ("decoder_warmup_steps", self.decoder_warmup_steps is not None, is_bertsum and not extracts),
            ("lora", self.lora is not None, not is_bertsum),
            ("chunk_tokens", bool(self.chunk_tokens), not is_bertsum),
            ("decoder_layers", self.decoder_layers is not None, not is_bertsum),
            ("preset", self.preset.startswith(("modern-", FEW_SHOT)), not is_bertsum),
            ("tokenizer", self.tokenizer is not None, not is_pretrained(self.system)),
        ):
            if given and not applies:
                raise GapsumError(f"{flag_of(name)} does not apply to --system {self.system}.")
        if self.init is None and self.system == "bertsum-ext-abs":
            raise GapsumError("bertsum-ext-abs needs a run of bertsum-ext as --init.")
        if self.init is None and is_pretrained(self.system):
            object.__setattr__(self, "init", DEFAULT_ENCODER)
