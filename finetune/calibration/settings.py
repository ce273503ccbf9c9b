"""The settings of `gapsum calibrate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from finetune.models.settings import CandidateSettings, DecodingSettings
from finetune.training.settings import FinetuneSettings
from gapsum.commands.settings import FROM_PRESET, setting
from gapsum.runtime.errors import GapsumError
from gapsum.training.settings import LORA_RATES, LORA_TRAINING, USUAL_TRAINING

# The settings that were best on validation data; see docs/reference/scores.md. The batch is BRIO's.
_TRAINING = USUAL_TRAINING | {"optimizer": "adafactor", "schedule": "linear", "dropout": 0.0}
_TRAINING |= {"batch_size": 32, "steps": 1000, "rank_alpha": 0.0, "rank_weight": 4.0}
_RATES = {"adafactor": 2e-3, "adamw": 2e-4, "muon": 2e-4}
# A model that already does its task is moved more gently than in fine-tuning, by these shares of the rates there.
_SHARE_OF_HIGHEST_RATE, _SHARE_OF_LORA_RATE = 2 / 3, 0.2


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(CandidateSettings, FinetuneSettings):
    """The settings of `gapsum calibrate`."""

    _command = "calibrate"

    init: str = setting("the fine-tuned model: a run, a transformers folder or a hub name", metavar="MODEL")
    rank_by: Literal["rouge", "support", "both"] = setting(
        "what makes a candidate better; both is the mean of its two ranks", "rouge"
    )
    candidates: int = setting("summaries to rank for each document", 16, minimum=2, maximum=256, topic="Candidates")
    candidates_dir: str | None = setting(
        "where the candidates are kept; runs with the same folder share them (default: in --out)",
        None,
        metavar="DIR",
        may_change=True,
    )
    rouge_mix: Literal["mean", "harmonic"] = setting(
        "the mean of ROUGE-1, -2 and -Lsum, or the harmonic mean of ROUGE-1 and -2", "mean", topic="Objective"
    )
    rank_alpha: float | None = setting(
        "a candidate's log probability is divided by length^alpha", FROM_PRESET, minimum=0
    )
    rank_scale: float | None = setting(
        "and multiplied by this (default: from the references' mean length)", None, above=0
    )
    rank_margin: float = setting("by how much scores must differ, for each place between them", 0.001, minimum=0)
    rank_weight: float = setting("the weight of the ranking loss", FROM_PRESET, above=0)
    reference_weight: float = setting("the weight of the reference's cross-entropy", 0.1, minimum=0)
    select_by: Literal["loss", "rouge"] = setting(
        "what makes a checkpoint the best, on validation", "rouge", topic="Validation and test"
    )

    # The flags of `finetune` that it lacks. Batches with candidates have no fixed shape to compile for.
    system: ClassVar[Any] = "seq2seq"  # type: ignore[misc]
    preset: ClassVar[Any] = "base"  # type: ignore[misc]
    compile: ClassVar[Any] = False  # type: ignore[misc]
    interval_segments: ClassVar[Any] = True  # type: ignore[misc]
    folds: ClassVar[Any] = None  # type: ignore[misc]
    fold: ClassVar[Any] = None  # type: ignore[misc]
    tokenizer: ClassVar[Any] = None  # type: ignore[misc]
    decoder_layers: ClassVar[Any] = None  # type: ignore[misc]
    windows: ClassVar[Any] = None  # type: ignore[misc]
    sentences: ClassVar[Any] = None  # type: ignore[misc]
    sentence_layers: ClassVar[Any] = None  # type: ignore[misc]
    decoder_learning_rate: ClassVar[Any] = None  # type: ignore[misc]
    decoder_warmup_steps: ClassVar[Any] = None  # type: ignore[misc]

    @classmethod
    def _defaults_by_case(cls) -> Mapping[str, Mapping[str, Any]]:
        shared = {"validation_examples", "validate_every", "warmup_steps", "best_checkpoints", "limited_recall"}
        shared |= {"cut"}
        usual = {name: value for name, value in super()._defaults_by_case()[""].items() if name in shared}
        rate = f"{_RATES['adafactor']} or, with adamw or muon, {_RATES['adamw']}; at most what suits the model"
        return {
            "": {**DecodingSettings._defaults_by_case()[""], **usual, **_TRAINING, "learning_rate": rate},
            "a known data set": {"cut": True},
            "--lora": LORA_TRAINING | {"learning_rate": _SHARE_OF_LORA_RATE * LORA_RATES["adamw"]},
        }

    def _preset_values(self) -> Mapping[str, Any]:
        values = {**super()._preset_values(), **_TRAINING, **self._lora_values()}
        if self.lora:
            return values | {"learning_rate": _SHARE_OF_LORA_RATE * values["learning_rate"]}
        optimizer = values["optimizer"] if self.optimizer is FROM_PRESET else self.optimizer
        return values | {"learning_rate": _RATES[optimizer]}

    def _highest_default_rate(self) -> float:
        return float(f"{_SHARE_OF_HIGHEST_RATE * super()._highest_default_rate():.2g}")

    def _following_start(self) -> Self:
        return self

    @property
    def _needs_checker(self) -> bool:
        return super()._needs_checker or self.rank_by != "rouge"

    def _check_together(self) -> None:
        super()._check_together()
        if self.rank_by == "support" and self.rouge_mix != "mean":
            raise GapsumError("--rouge-mix does not apply to --rank-by support.")
