"""The table of the defaults of fine-tuning and calibration. `plan.py` applies it, and `--help` prints it."""

import math
from typing import Any, NamedTuple

from finetune.models.bertsum.presets import decoding_values
from gapsum.commands.settings import HelpTable
from gapsum.labelled.catalog import KNOWN_DATASETS, XLSUM_DATASETS, KnownDataset
from gapsum.training.defaults import (
    USUAL_TRAINING,
    Preset,
    combine_presets,
    describe_defaults,
    max_learning_rate_table,
    preset_tables,
)

FEW_SHOT = "few-shot"


def _bertsum_learning_rates(for_adam: float) -> dict[str, float]:
    """Return a learning rate for each optimizer. Adafactor's is relative to the weights, which are about 0.05."""
    return {"adafactor": 20 * for_adam, "adamw": for_adam, "muon": for_adam}


# Each row holds what it changes, and overrides the rows above it. `plan._preset_rows` chooses the rows of a run.
PRESETS = {
    # PEGASUS's low-resource protocol, which also suits a user's own data set of unknown size.
    "usual": Preset(
        {"optimizer": "adafactor", "batch_size": 256, "steps": 2000, "best_checkpoints": 1, **USUAL_TRAINING},
        {"adafactor": 5e-4, "adamw": 1e-4, "muon": 1e-4},
    ),
    # A known data set's row, from `known_dataset_preset`, applies at this place in the order.
    # The paper's learning rates would barely move a small or an untrained model.
    "tiny, modern-tiny": Preset(
        {"batch_size": 32, "steps": 1000},
        {"adafactor": 5e-3, "adamw": 1e-3, "muon": 1e-3},
    ),
    # These values suit 100 examples. `plan._fit_few_shot` scales them to the data.
    "few-shot": Preset(
        {"batch_size": 8, "steps": 40, "schedule": "linear"},
        {"adafactor": 3e-3, "adamw": 3e-4, "muon": 3e-4},
    ),
    "from scratch": Preset(learning_rates={"adafactor": 0.01}),
    "modern, from scratch": Preset({"optimizer": "muon"}),
    # Adafactor's updates are relative to the weights' magnitude, and an adapter starts at zero. So AdamW is the
    # default, and Adafactor needs a high learning rate.
    "with --lora": Preset(
        {"optimizer": "adamw"},
        {"adafactor": 0.03, "adamw": 1e-3, "muon": 1e-3},
    ),
    # BERTSUM's learning rate is 2e-3 * min(step^-0.5, step * warmup^-1.5), which peaks at 2e-3 / √warmup.
    "extractive BERTSUM": Preset(
        {"optimizer": "adamw", "batch_size": 36, "steps": 50_000, "best_checkpoints": 3},
        _bertsum_learning_rates(2e-3 / math.sqrt(10_000)),
    ),
    "abstractive BERTSUM": Preset(
        {"optimizer": "adamw", "batch_size": 36, "steps": 200_000, "best_checkpoints": 3},
        _bertsum_learning_rates(2e-3 / math.sqrt(20_000)),
    ),
    "BERTSUM with --examples": Preset({"steps": 2000}),
    "tiny bertsum-*": Preset({"batch_size": 16, "steps": 1000}, _bertsum_learning_rates(1e-4)),
    "tiny transformer-*": Preset({"batch_size": 16, "steps": 1000}, _bertsum_learning_rates(5e-4)),
    # These were best on validation data; see docs/reference/scores.md. The batch is BRIO's.
    "calibrate": Preset(
        {"batch_size": 32, "steps": 1000, "schedule": "linear", "dropout": 0.0, "rank_alpha": 0.0, "rank_weight": 4.0},
        {"adafactor": 2e-3, "adamw": 2e-4, "muon": 2e-4},
    ),
    # A model that already does its task is moved more gently: these are a fifth of fine-tuning's learning rates.
    "calibrate with --lora": Preset(
        {"optimizer": "adamw"},
        {"adafactor": 6e-3, "adamw": 2e-4, "muon": 2e-4},
    ),
}
# Calibration also moves all weights more gently: it takes this share of `max_default_learning_rate` as its limit.
CALIBRATION_SHARE_OF_MAX_RATE = 2 / 3
# The peak of the paper's 0.1 * min(step^-0.5, step * 10000^-1.5), for an abstractive BERTSUM's decoder.
DECODER_LEARNING_RATES = _bertsum_learning_rates(1e-3)

# The lengths of an encoder-decoder's inputs and targets, on a data set that is not in the catalog.
INPUT_TOKENS, TARGET_TOKENS = 512, 128
VALIDATION_EXAMPLES = 1000


def known_dataset_preset(known: KnownDataset) -> Preset:
    """Return PEGASUS's values for training on the whole of a known data set."""
    return Preset({"steps": known.steps}, {"adafactor": known.learning_rate})


class Intervals(NamedTuple):
    """The default warm-up and validation interval, which grow with the steps up to the papers' values."""

    # The warm-up is the steps divided by this.
    warmup_divisor: int
    max_warmup_steps: int
    max_validate_every: int


INTERVALS = {
    "usual": Intervals(warmup_divisor=10, max_warmup_steps=10_000, max_validate_every=1000),
    "extractive BERTSUM": Intervals(warmup_divisor=5, max_warmup_steps=10_000, max_validate_every=1000),
    "abstractive BERTSUM": Intervals(warmup_divisor=10, max_warmup_steps=20_000, max_validate_every=2500),
}


# The same values, for `--help`

_FINETUNING_ROWS = {case: row for case, row in PRESETS.items() if not case.startswith("calibrate")}
_CALIBRATION_ROWS = {
    "usual": combine_presets([PRESETS["usual"], PRESETS["calibrate"]]),
    "with --lora": PRESETS["calibrate with --lora"],
}
_SHARED_DEFAULTS = {
    "warmup_steps": f"usually a tenth of the steps, at most {INTERVALS['usual'].max_warmup_steps}",
    "validate_every": f"usually a twentieth of the steps, from 20 to {INTERVALS['usual'].max_validate_every}",
    "validation_examples": VALIDATION_EXAMPLES,
    "limited_recall": "on for nyt",
    "cut": "on for a known data set",
}


def finetuning_defaults() -> dict[str, Any]:
    """Return what the help of `finetune` and `sweep` gives as each flag's default."""
    return {
        **describe_defaults(PRESETS["usual"], _FINETUNING_ROWS.values()),
        **_SHARED_DEFAULTS,
        "optimizer": "usually adamw with --lora, else the one with which gapsum trained --init, else adafactor; "
        "see Presets below",
        "preset": f"base, or {FEW_SHOT} for --folds with --init",
        "input_tokens": f"usually {INPUT_TOKENS}; see Known data sets below",
        "target_tokens": f"usually {TARGET_TOKENS}; see Known data sets below",
        "min_tokens": "usually 0",
        **dict.fromkeys(("beams", "alpha", "length_penalty", "block_trigrams"), "usually the model's own"),
        "sentences": "as many as LEAD takes",
        "windows": False,
        "language": "a known data set's, the model's own, or else detected",
    }


def calibration_defaults() -> dict[str, Any]:
    """Return what the help of `calibrate` gives as each flag's default."""
    return describe_defaults(_CALIBRATION_ROWS["usual"], _CALIBRATION_ROWS.values()) | _SHARED_DEFAULTS


def finetuning_tables() -> list[HelpTable]:
    """Return the tables with which the help of `finetune` and `sweep` ends."""
    note = (
        "The cases tiny, modern-tiny and few-shot are values of --preset, and from scratch means without --init. "
        "Without --lora, an encoder-decoder that gapsum trained keeps the optimizer that trained it last, and the "
        "limits further below may lower the learning rate. "
        f"--preset {FEW_SHOT} fits the batch, the steps and the lengths to the data, "
        "and lowers the learning rate for fewer than 100 examples."
    )
    intervals = [
        [case, f"steps / {row.warmup_divisor}", row.max_warmup_steps, row.max_validate_every]
        for case, row in INTERVALS.items()
    ]
    interval_headings = ["Case", "Warm-up", "Longest warm-up", "Most steps between validations"]
    return [
        *preset_tables(_FINETUNING_ROWS, note),
        max_learning_rate_table(),
        HelpTable("Warm-up and validation", "", interval_headings, intervals),
        _known_datasets_table(),
    ]


def calibration_tables() -> list[HelpTable]:
    """Return the tables with which the help of `calibrate` ends."""
    return [*preset_tables(_CALIBRATION_ROWS, ""), max_learning_rate_table("two thirds of ")]


def _known_datasets_table() -> HelpTable:
    bertsum = decoding_values(None)
    text = (
        "An encoder-decoder takes these lengths and this alpha, with 8 beams and --length-penalty paper. "
        "Without --examples, the steps and Adafactor's learning rate replace those of the usual preset. "
        "XL-Sum's largest languages take more steps, for ten epochs. "
        f"BERTSUM decodes as in its own paper, with {bertsum['beams']} beams and no repeated trigram."
    )
    rows = [
        [name, known.input_tokens, known.target_tokens, known.alpha, known.steps, known.learning_rate]
        for name, known in (KNOWN_DATASETS | {"xlsum:LANGUAGE": XLSUM_DATASETS["french"]}).items()
    ]
    return HelpTable("Known data sets", text, ["Name", "Input", "Target", "Alpha", "Steps", "adafactor"], rows)
