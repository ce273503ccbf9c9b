"""What the plans of pretraining and fine-tuning share: rows of presets, stored values, and limits for `--init`.

A setting that the user leaves out has the value `FROM_PRESET` until the command's `resolve` gives it one. The two
`resolve` functions are in `pretrain/training/plan.py` and `finetune/training/plan.py`. This module needs no torch.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gapsum.commands.help import format_value
from gapsum.commands.settings import FROM_PRESET, HelpTable, identity_values
from gapsum.model.resolve import ModelKind, resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.branching.origin import origin_run
from gapsum.training.run import RunFolder
from gapsum.training.settings import TrainingSettings

S = TypeVar("S", bound=TrainingSettings)

_OPTIMIZERS = ("adafactor", "adamw", "muon")

# Every table of presets begins with these values.
USUAL_TRAINING: dict[str, Any] = {
    "dropout": 0.1,
    "schedule": "inverse-sqrt",
    "weight_decay": 0.0,
    "clip_norm": 0.0,
    "skip_spikes": False,
}


# Presets


@dataclass(frozen=True)
class Preset:
    """One row of a table of presets. It holds only the defaults that it changes."""

    # Defaults by the name of their setting.
    values: Mapping[str, Any] = field(default_factory=dict)
    # The default learning rate by optimizer. Adafactor's is relative to the weights' RMS; the others are absolute.
    learning_rates: Mapping[str, float] = field(default_factory=dict)


def combine_presets(rows: Iterable[Preset]) -> Preset:
    """Return the defaults that the rows give together. A later row overrides an earlier one."""
    values: dict[str, Any] = {}
    learning_rates: dict[str, float] = {}
    for row in rows:
        values.update(row.values)
        learning_rates.update(row.learning_rates)
    return Preset(values, learning_rates)


def is_given(value: object) -> bool:
    """Return whether a setting has a value, and is not left to the presets."""
    return value is not FROM_PRESET


def with_defaults(settings: S, defaults: Mapping[str, Any]) -> S:
    """Return the settings with a default for each one that is left out. They are checked again with those."""
    left_out = {name: defaults[name] for name, value in vars(settings).items() if not is_given(value)}
    return dataclasses.replace(settings, **left_out)


# What a run has stored


def find_stored_run(settings: TrainingSettings, command: str) -> RunFolder | None:
    """Return the run of `command` that these settings continue or branch from, or None if they begin a new one."""
    run = RunFolder(settings.out)
    if not run.has_begun and settings._origin_checkpoint:
        run = origin_run(settings._origin_checkpoint)
    return run if run.has_begun and run.command == command else None


def with_stored_values(settings: S, run: RunFolder, excepted: Collection[str] = ()) -> S:
    """Return the settings with the run's stored value for each one that is left out and that decides the result."""
    left_out = [name for name in identity_values(settings) if not is_given(getattr(settings, name))]
    stored = {name: run.identity[name] for name in left_out if name not in excepted}
    try:
        return dataclasses.replace(settings, **stored)
    except GapsumError:  # The flags contradict the run. The later comparison with its identity tells the user how.
        return settings


# What trained weights can bear


def defaults_for_init(settings: TrainingSettings) -> dict[str, Any]:
    """Return the defaults that the kind of --init changes. Decoder-only models are trained without dropout."""
    init = getattr(settings, "init", None)
    if init and not is_given(settings.dropout) and resolve_model(init).kind is ModelKind.DECODER_ONLY:
        return {"dropout": 0.0}
    return {}


_SMALL_HIDDEN_SIZE = 256
_T5_TYPES = ("t5", "mt5", "umt5", "longt5")
_SMALL, _T5, _OTHER = f"hidden size up to {_SMALL_HIDDEN_SIZE}", "a larger T5", "any other model"
_DECODER_ONLY = "a larger decoder-only model"
# `tokenizer adapt` has drawn the embeddings of most tokens at random, and those have far to go.
_T5_WITH_RANDOM_ROWS, _MOSTLY_DRAWN = "a larger T5 with new embeddings", 0.5
# The presets' learning rates are for random weights, or for one model of one paper, and can undo what a model has
# learnt. T5's weights are several times as large as other models', so it takes higher absolute learning rates.
# docs/reference/scores.md has the measurements behind this table.
MAX_DEFAULT_LEARNING_RATES = {
    _SMALL: {"adafactor": 5e-3, "adamw": 1e-3, "muon": 1e-3},
    _T5: {"adafactor": 3e-3, "adamw": 3e-4, "muon": 3e-4},
    _T5_WITH_RANDOM_ROWS: {"adafactor": 1e-2, "adamw": 3e-4, "muon": 3e-4},
    _DECODER_ONLY: {"adafactor": 3e-4, "adamw": 3e-5, "muon": 1e-4},
    _OTHER: {"adafactor": 1e-3, "adamw": 3e-5, "muon": 1e-4},
}


def max_default_learning_rate(init: str, optimizer: str) -> float:
    """Return the highest learning rate that is a default for training all the weights of this model."""
    model = resolve_model(init)
    if model.hidden_size and model.hidden_size <= _SMALL_HIDDEN_SIZE:
        row = _SMALL
    elif model.model_type in _T5_TYPES:
        row = _T5_WITH_RANDOM_ROWS if model.drawn_share > _MOSTLY_DRAWN else _T5
    elif model.kind is ModelKind.DECODER_ONLY:
        row = _DECODER_ONLY
    else:
        row = _OTHER
    return MAX_DEFAULT_LEARNING_RATES[row][optimizer]


# The same tables, for `--help`

_OWN_COLUMNS = ("optimizer", "batch_size", "steps")


def describe_defaults(usual: Preset, rows: Collection[Preset]) -> dict[str, Any]:
    """Return what the help says of each default: its usual value, and whether any of the rows has another."""
    defaults = {**usual.values, "learning_rate": usual.learning_rates[usual.values["optimizer"]]}
    for name, value in defaults.items():
        if name == "learning_rate" or any(row.values.get(name, value) != value for row in rows):
            defaults[name] = f"usually {format_value(value)}; see Presets below"
    return defaults


def preset_tables(rows: Mapping[str, Preset], note: str) -> list[HelpTable]:
    """Return a table of presets as the help shows it. `note` says what else changes the defaults."""
    main_rows, other_rows = [], []
    for case, preset in rows.items():
        values = [preset.values.get(name, "") for name in _OWN_COLUMNS]
        learning_rates = [preset.learning_rates.get(optimizer, "") for optimizer in _OPTIMIZERS]
        if any(values + learning_rates):
            main_rows.append([case, *values, *learning_rates])
        others = {name: value for name, value in preset.values.items() if name not in _OWN_COLUMNS}
        if others:
            pairs = (f"{name.replace('_', '-')}={format_value(value)}" for name, value in others.items())
            other_rows.append([case, ", ".join(pairs)])
    text = (
        "A flag that is left out takes its value from this table. The first row always applies, and each later row "
        "that applies overrides the cells that it fills. A run that has begun "
        "keeps the values that it stored instead, except for --steps. "
        "The last three columns are the learning rate with each optimizer."
    )
    return [
        HelpTable("Presets", f"{text} {note}", ["Case", "Optimizer", "Batch", "Steps", *_OPTIMIZERS], main_rows),
        HelpTable("Other values of the presets", "", ["Case", "Values"], other_rows),
    ]


def max_learning_rate_table(share: str = "") -> HelpTable:
    """Return `MAX_DEFAULT_LEARNING_RATES` as the help shows it. `share` is, in words, the part that a command takes."""
    rows = [[model, *map(rates.get, _OPTIMIZERS)] for model, rates in MAX_DEFAULT_LEARNING_RATES.items()]
    text = f"When all weights of an encoder-decoder are trained, a default learning rate is at most {share}this."
    return HelpTable("Limits for a trained model", text, ["Model in --init", *_OPTIMIZERS], rows)
