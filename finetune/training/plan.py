"""Decides every setting of a fine-tuning or calibration run, and so of a sweep's cell. This module needs no torch.

`resolve` is the only place where a training default is chosen. Each setting takes the first value that exists:

1. The flag that the user gave. A run that has begun refuses a flag that contradicts what it has stored.
2. The value that the run has stored, whatever the defaults have become since. `--steps` is not among these,
   because a run may be extended.
3. The default from the table in `presets.py`, adjusted to the starting model and to the number of examples.

`start.py` then decides the model's sizes, vocabulary and decoding. The learning rate that is decided here is the peak:
the task's `parameter_groups` makes a schedule of it, which the engine reads at every step.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, TypeVar

from finetune.data.dataset import Dataset, fold_dataset, load_dataset
from finetune.data.split_rules import resolve_split_rules
from finetune.evaluation.support.settings import DEFAULT_CHECKER
from finetune.models.bertsum.presets import DEFAULT_ENCODER, has_pretrained_encoder, is_extractive
from finetune.training import presets
from finetune.training.presets import FEW_SHOT, PRESETS
from finetune.training.settings import CalibrateSettings, FinetuneSettings, ModelOptions, SupervisedSettings
from gapsum.commands.settings import find_setting, flag_of, identity_values
from gapsum.io.models.model_source import canonical_path
from gapsum.labelled.catalog import find_known_dataset
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.branching.origin import cool_down_end
from gapsum.training.defaults import (
    Preset,
    combine_presets,
    defaults_for_init,
    find_stored_run,
    is_given,
    max_default_learning_rate,
    with_defaults,
    with_stored_values,
)
from gapsum.training.resume import start_identity
from gapsum.training.run import RunFolder, fold_folder

S = TypeVar("S", bound=SupervisedSettings)

# The settings in which the folds of one run may differ. All but the first follow from the number of examples.
PER_FOLD_SETTINGS = ("fold", "steps", "batch_size", "learning_rate")
# A learning rate of more than this many times AdamW's highest default was meant for Adafactor.
_MAX_PLAUSIBLE_FACTOR = 30


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """Everything that was decided about how a run trains. Later code reads this, and derives no default again."""

    # The settings, with a value in place of each `FROM_PRESET`: `optimizer`, `learning_rate`, `steps` and so on.
    # `config.json` stores them as `settings`.
    settings: SupervisedSettings
    # Those of the settings that say which model is built. Calibration, which lacks these flags, has their defaults.
    model: ModelOptions
    folds: int | None
    # With `folds`, 0 is the final run on all rows.
    fold: int | None

    # The flags of these names stay None in `settings` if they are left out. `config.json` stores the values in force
    # under `derived`.
    warmup_steps: int
    validate_every: int
    validation_examples: int
    # Only an abstractive BERTSUM has these two.
    decoder_learning_rate: float | None = None
    decoder_warmup_steps: int | None = None
    # Only a run that checks facts has this.
    checker: str | None = None


_DERIVED_FIELDS = (
    "warmup_steps",
    "validate_every",
    "validation_examples",
    "decoder_learning_rate",
    "decoder_warmup_steps",
    "checker",
)


def resolve(settings: SupervisedSettings, *, train_examples: int | None = None, is_estimate: bool = False) -> RunPlan:
    """Return the plan of the run that these settings begin or continue.

    The data set is prepared only if the plan depends on its size, and the caller gives no `train_examples`.
    An estimate reads neither a stored run nor --init, which an earlier stage may have yet to make.
    """
    # What the run has stored counts from here on as if the user had given it.
    stored_run = None if is_estimate else find_stored_run(settings, settings._command)
    if stored_run:
        settings = with_stored_values(settings, stored_run)
    if not is_estimate:
        settings = with_values_of_first_fold(settings)
    settings = _with_implied_flags(settings)
    model = _model_options(settings)

    # The rows of the table that apply to this run give a default for everything else.
    preset = combine_presets(_preset_rows(settings, model))
    defaults = {**preset.values, **_test_defaults(settings)}

    if not is_estimate:
        defaults |= defaults_for_init(settings)

    # --init decides the optimizer and limits the learning rate only in full fine-tuning: not with LoRA or BERTSUM.
    is_full_finetuning = model.system == "seq2seq" and not settings.lora
    fully_trained_init = settings.init if is_full_finetuning and not is_estimate else None

    # The optimizer comes first, since each optimizer has its own learning rate.
    if is_given(settings.optimizer):
        defaults["optimizer"] = settings.optimizer
    elif fully_trained_init and isinstance(settings, FinetuneSettings):
        defaults["optimizer"] = _optimizer_of_init(settings, fully_trained_init) or defaults["optimizer"]
    defaults["learning_rate"] = preset.learning_rates[defaults["optimizer"]]

    # --preset few-shot scales the steps, the batch and the learning rate to the data, with or without LoRA.
    all_given = all(map(is_given, (settings.steps, settings.batch_size, settings.learning_rate)))
    fits_few_shot = model.preset == FEW_SHOT and not all_given
    if train_examples is None:
        train_examples = _count_train_examples(settings) if fits_few_shot or settings.epochs else 0
    if fits_few_shot:
        defaults |= _fit_few_shot(defaults["learning_rate"], train_examples)

    # A default learning rate must not undo what the starting model has learnt.
    if fully_trained_init and not is_given(settings.learning_rate):
        max_learning_rate = _max_learning_rate(settings, fully_trained_init, defaults["optimizer"])
        defaults["learning_rate"] = min(defaults["learning_rate"], max_learning_rate)

    # Only the flags that were left out take these defaults.
    settings = with_defaults(settings, defaults)
    settings = dataclasses.replace(settings, steps=_steps(settings, train_examples), epochs=None)

    model = _model_options(settings)  # This is taken again, so that it holds the resolved values.
    folds, fold = _folds_and_fold(settings)
    derived = _derive(settings, model)
    if stored_run:
        derived |= {name: value for name, value in stored_run.derived_values.items() if name in derived}
    return RunPlan(settings=settings, model=model, folds=folds, fold=fold, **derived)


def _with_implied_flags(settings: SupervisedSettings) -> SupervisedSettings:
    """Fill in the flags that only depend on other flags: `--preset`, BERTSUM's `--init`, and `--fold`."""
    if not isinstance(settings, FinetuneSettings):
        return settings
    implied: dict[str, Any] = {}
    if not is_given(settings.preset):
        # Folds have no validation, which would end the 2,000 steps of `base` early.
        is_few_shot = settings.folds and settings.init and settings.system == "seq2seq"
        implied["preset"] = FEW_SHOT if is_few_shot else "base"
    if settings.init is None and has_pretrained_encoder(settings.system):
        implied["init"] = DEFAULT_ENCODER
    if settings.folds and settings.fold is None:
        implied["fold"] = 0
    return dataclasses.replace(settings, **implied)


def _preset_rows(settings: SupervisedSettings, model: ModelOptions) -> list[Preset]:
    """Return the rows of `PRESETS` that apply to a run. Each overrides those before it."""
    rows = [PRESETS["usual"]]
    if isinstance(settings, CalibrateSettings):
        rows.append(PRESETS["calibrate"])
        if settings.lora:
            rows.append(PRESETS["calibrate with --lora"])
    elif model.system == "seq2seq":
        known = find_known_dataset(settings.dataset)
        if known and settings.examples is None:
            rows.append(presets.known_dataset_preset(known))
        if model.preset in ("tiny", "modern-tiny"):
            rows.append(PRESETS["tiny, modern-tiny"])
        if model.preset == FEW_SHOT:
            rows.append(PRESETS["few-shot"])
        if settings.init is None:
            rows.append(PRESETS["from scratch"])
        if settings.init is None and model.preset.startswith("modern-"):
            rows.append(PRESETS["modern, from scratch"])
        if settings.lora:
            rows.append(PRESETS["with --lora"])
    else:
        rows.append(PRESETS[_case_of_system(model.system)])
        if settings.examples is not None:
            rows.append(PRESETS["BERTSUM with --examples"])
        if model.preset == "tiny":
            rows.append(PRESETS["tiny bertsum-*" if has_pretrained_encoder(model.system) else "tiny transformer-*"])
    return rows


def _case_of_system(system: str) -> str:
    """Return the key of a `--system` in `PRESETS` and in `INTERVALS`."""
    if system == "seq2seq":
        return "usual"
    return "extractive BERTSUM" if is_extractive(system) else "abstractive BERTSUM"


def _test_defaults(settings: SupervisedSettings) -> dict[str, bool]:
    """Return how the test is made by default. A known data set is tested as its papers did."""
    known = find_known_dataset(settings.dataset)
    if known is None:
        return {"cut": False, "limited_recall": False}
    return {"cut": True, "limited_recall": known.limited_recall}


def _optimizer_of_init(settings: FinetuneSettings, init: str) -> str | None:
    """Return the optimizer with which gapsum last trained --init, if any. A model fine-tunes best with that one.

    Raise if that is AdamW, and `--learning-rate` is so high that it must have been meant for Adafactor.
    """
    optimizer = resolve_model(init).last_optimizer
    if optimizer == "adamw" and is_given(settings.learning_rate):
        usual_rate = max_default_learning_rate(init, optimizer)
        if settings.learning_rate > _MAX_PLAUSIBLE_FACTOR * usual_rate:
            raise GapsumError(
                f"{init} was trained with AdamW, for which --learning-rate {settings.learning_rate:g} is far "
                f"above the usual {usual_rate:g}. Name the --optimizer that this learning rate is meant for."
            )
    return optimizer


def _fit_few_shot(learning_rate: float, examples: int) -> dict[str, Any]:
    """Return the steps, the batch and the learning rate, which all grow with the square root of the examples.

    With 100 examples they are the preset's. The learning rate does not grow beyond that, and the batch first doubles
    at about 1,400 examples.
    """
    few_shot, root = PRESETS["few-shot"].values, math.sqrt(examples)
    return {
        "steps": round(few_shot["steps"] / 10 * root),
        "batch_size": few_shot["batch_size"] * max(round(root / 25), 1),
        "learning_rate": _two_digits(learning_rate * min(root / 10, 1)),
    }


def _max_learning_rate(settings: SupervisedSettings, init: str, optimizer: str) -> float:
    """Return the highest default learning rate for training all the weights of --init."""
    learning_rate = max_default_learning_rate(init, optimizer)
    if isinstance(settings, CalibrateSettings):
        return _two_digits(presets.CALIBRATION_SHARE_OF_MAX_RATE * learning_rate)
    return learning_rate


def _two_digits(learning_rate: float) -> float:
    return float(f"{learning_rate:.2g}")


def _steps(settings: SupervisedSettings, train_examples: int) -> int:
    """Return the run's last step. `--examples 0`, `--cool-down-from` and `--epochs` take the place of `--steps`."""
    if settings.examples == 0:
        return 0
    if settings.cool_down_from:
        return cool_down_end(settings.cool_down_from, settings.cool_down_steps)
    if settings.epochs:
        batch_size = max(min(settings.batch_size, train_examples), 1)
        return math.ceil(round(settings.epochs * train_examples / batch_size, 6))
    return settings.steps


def _derive(settings: SupervisedSettings, model: ModelOptions) -> dict[str, Any]:
    """Return those of `_DERIVED_FIELDS` that the run has: each flag's value, or else a default."""
    intervals = presets.INTERVALS[_case_of_system(model.system)]
    derived: dict[str, Any] = {
        "warmup_steps": min(settings.steps // intervals.warmup_divisor, intervals.max_warmup_steps),
        "validate_every": min(max(settings.steps // 20, 20), intervals.max_validate_every),
        "validation_examples": presets.VALIDATION_EXAMPLES,
    }
    if _case_of_system(model.system) == "abstractive BERTSUM":
        encoder_warmup = derived["warmup_steps"] if settings.warmup_steps is None else settings.warmup_steps
        derived["decoder_learning_rate"] = presets.DECODER_LEARNING_RATES[settings.optimizer]
        derived["decoder_warmup_steps"] = encoder_warmup // 2
    if settings._needs_checker:
        derived["checker"] = DEFAULT_CHECKER
    given = {name: getattr(settings, name) for name in derived if getattr(settings, name) is not None}
    return derived | given


# Stand-ins for the flags that `gapsum calibrate` lacks


def _model_options(settings: SupervisedSettings) -> ModelOptions:
    """Return the flags that say which model is built: the settings themselves, or for calibration the defaults."""
    return settings if isinstance(settings, FinetuneSettings) else ModelOptions(preset="base")


def _folds_and_fold(settings: SupervisedSettings) -> tuple[int | None, int | None]:
    return (settings.folds, settings.fold) if isinstance(settings, FinetuneSettings) else (None, None)


# The data and the folds


def load_run_dataset(settings: SupervisedSettings) -> Dataset:
    """Return the data set as the run sees it: with `--folds`, the rows are divided as its fold needs them."""
    dataset = load_dataset(settings.dataset, settings)
    folds, fold = _folds_and_fold(settings)
    return fold_dataset(dataset, folds, fold) if folds else dataset


def _count_train_examples(settings: SupervisedSettings) -> int:
    available = len(load_run_dataset(settings).splits["train"])
    return available if settings.examples is None else min(available, settings.examples)


def with_values_of_first_fold(settings: S) -> S:
    """Fill in what the first fold has stored, so that all folds agree even if the defaults change between them."""
    folds, fold = _folds_and_fold(settings)
    if not folds or fold:
        return settings
    first_fold = RunFolder(fold_folder(settings.out, 1))
    if not first_fold.has_begun or first_fold.command != settings._command:
        return settings
    return with_stored_values(settings, first_fold, excepted=PER_FOLD_SETTINGS)


# Checking and storing a plan


def refuse_unused_flags(settings: SupervisedSettings) -> None:
    """Raise for a flag whose value the run would ignore. A flag that is given its default is accepted."""
    settings = _with_implied_flags(settings)
    if not isinstance(settings, FinetuneSettings):
        return
    unused: dict[str, str] = {}
    if settings.folds:
        for name in ("select_by", "best_checkpoints", "cap_validation"):
            unused[name] = "--folds, which validates nothing"
    if is_extractive(settings.system):
        unused["label_smoothing"] = f"--system {settings.system}"
    if settings.windows and settings.cut:
        unused["cut"] = "--windows, which reads all of a document"

    defaults = {**combine_presets(_preset_rows(settings, settings)).values, **_test_defaults(settings)}
    for name, case in unused.items():
        value, default = getattr(settings, name), defaults.get(name, find_setting(FinetuneSettings, name).default)
        if is_given(value) and value != default:
            raise GapsumError(f"{flag_of(name)} does not apply to {case}. Leave one out.")


def run_identity(plan: RunPlan) -> dict[str, Any]:
    """Return the values that must stay the same when the run is continued, but for the data's fingerprint."""
    settings, tokenizer = plan.settings, plan.model.tokenizer
    identity = identity_values(settings) | start_identity(settings.init)
    identity["tokenizer"] = canonical_path(tokenizer) if tokenizer else tokenizer
    identity["split_rules"] = resolve_split_rules(settings)
    # Pretraining may change these two, but here validation chooses the result.
    identity["validate_every"] = settings.validate_every
    if settings.examples != 0:
        identity["validation_examples"] = settings.validation_examples
    if plan.folds:
        identity["fold"] = plan.fold or None
        identity["steps"] = settings.steps  # The folds' scores would not hold for a longer run.
    return identity


def store_plan(plan: RunPlan, run: RunFolder) -> None:
    """Store the part of the plan that is not among its settings, which the run stores when it starts."""
    values = {name: getattr(plan, name) for name in _DERIVED_FIELDS}
    run.record_derived(**{name: value for name, value in values.items() if value is not None})
