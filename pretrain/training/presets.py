"""The table of pretraining's defaults. `plan.py` applies it, and `--help` prints it.

`base`, `large` and `mixed` are the paper's presets. `tiny` suits a laptop, and `small` one GPU. Each `modern-` preset
has the data and about the FLOPs of its namesake, with another model and another way to train it.
"""

import math
from typing import Any, get_args

import numpy as np

from gapsum.commands.settings import HelpTable
from gapsum.model.family import ModelSize, architecture_class_of
from gapsum.training.defaults import (
    USUAL_TRAINING,
    Preset,
    combine_presets,
    describe_defaults,
    max_learning_rate_table,
    preset_tables,
)

_USUAL_GAPS = {
    "strategy": "ind-orig",
    "ratio": (0.3,),
    "kept_share": 0.0,
    "score_noise": 0.0,
    "phrase_words": 4,
    "word_mask_ratio": 0.0,
}

# Each row holds what it changes, and overrides the rows above it. `plan._preset_rows` chooses the rows of a run.
# Adafactor's learning rate is relative to each tensor's size. The others' are absolute, so they fall as models grow.
PRESETS = {
    "all": Preset({"optimizer": "adafactor", **USUAL_TRAINING, **_USUAL_GAPS}),
    "tiny": Preset(
        {"batch_size": 16, "steps": 2000, "kept_share": 0.5},
        {"adafactor": 0.03, "adamw": 2e-3, "muon": 8e-3},
    ),
    "small": Preset(
        {"batch_size": 256, "steps": 100_000, "kept_share": 0.2},
        {"adafactor": 0.01, "adamw": 5e-4, "muon": 2e-3},
    ),
    "base": Preset(
        {"batch_size": 256, "steps": 500_000},
        {"adafactor": 0.01, "adamw": 3e-4, "muon": 1e-3},
    ),
    "large": Preset(
        {"batch_size": 8192, "steps": 500_000, "ratio": (0.45,), "kept_share": 0.2},
        {"adafactor": 0.01, "adamw": 2e-4, "muon": 1e-3},
    ),
    "mixed": Preset(
        {"batch_size": 8192, "steps": 1_500_000, "ratio": (0.15, 0.45), "kept_share": 0.1, "score_noise": 0.04},
        {"adafactor": 0.01, "adamw": 2e-4, "muon": 1e-3},
    ),
    "modern-*": Preset(
        {
            "optimizer": "muon",
            "schedule": "wsd",
            "dropout": 0.0,
            "weight_decay": 0.1,
            "clip_norm": 1.0,
            "skip_spikes": True,
        }
    ),
    # An adapter starts at zero, and Adafactor's steps are relative to a tensor's size, so that one needs a high rate.
    "with --lora": Preset(
        {"optimizer": "adamw"},
        {"adafactor": 0.03, "adamw": 1e-3, "muon": 1e-3},
    ),
    "with --strategy none": Preset({"word_mask_ratio": 0.15}),
}
# The rows of these sizes span the widths, in rising order. A `modern-` preset has the width of its namesake.
_WIDTHS = {name: architecture_class_of(name).sizes[name].hidden for name in ("tiny", "small", "base", "large")}


def nearest_size(width: int) -> str:
    """Return the one of tiny, small, base and large whose width differs by the smallest factor."""
    return min(_WIDTHS, key=lambda name: abs(math.log(_WIDTHS[name] / width)))


def learning_rate_at(width: int, optimizer: str) -> float:
    """Return the default learning rate for `--width`, which follows a power law from each preset to the next.

    Beyond the largest preset, an absolute learning rate falls with 1 / width, about as it does between the presets.
    """
    widths = list(_WIDTHS.values())
    rates = [PRESETS[name].learning_rates[optimizer] for name in _WIDTHS]
    rate = math.exp(np.interp(math.log(width), np.log(widths), np.log(rates)))
    if optimizer != "adafactor":
        rate *= min(widths[-1] / width, 1)
    return float(f"{rate:.2g}")


def pretraining_defaults() -> dict[str, Any]:
    """Return what the help gives as each flag's default."""
    return {
        **describe_defaults(combine_presets([PRESETS["all"], PRESETS["tiny"]]), PRESETS.values()),
        **dict.fromkeys(("layers", "hidden", "feed_forward", "heads"), "see Model sizes below"),
        "gap_marks": "0, but 1 from a hidden size of 512 if the summaries of --gaps-like are one new sentence",
        "warmup_steps": "0, but with adamw, muon or --init a tenth of the steps, at most 2000",
        "validate_every": "a fifth of the steps, from 50 to 2000",
        "validation_examples": "8 batches, at most 8192",
    }


def pretraining_tables() -> list[HelpTable]:
    """Return the tables with which the help ends."""
    note = (
        "modern-base, for example, takes the rows all, base and modern-*. "
        "With --width, the learning rate is interpolated between the sizes."
    )
    sizes = [[name, *architecture_class_of(name).sizes[name]] for name in get_args(ModelSize)]
    return [
        *preset_tables(PRESETS, note),
        max_learning_rate_table(),
        HelpTable("Model sizes", "", ["Preset", "Layers", "Hidden", "Feed-forward", "Heads"], sizes),
    ]
