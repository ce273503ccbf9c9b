"""Fine-tuning's default batch, rate and steps."""

from typing import Any

from finetune.data.catalog import KNOWN_DATASETS, KnownDataset
from finetune.models.bertsum.presets import decoding_values, preset_of, training_values
from gapsum.training.settings import LORA_TRAINING, USUAL_TRAINING

# The paper's low-resource protocol, which also suits a user's own set of unknown size.
_FEW_EXAMPLES = {"batch_size": 256, "learning_rate": 5e-4, "steps": 2000}
# Adafactor's rate is relative to each tensor's size. The paper's rates would barely move a small or an untrained model.
_TINY = {"batch_size": 32, "learning_rate": 5e-3, "steps": 1000}
FEW_SHOT = "few-shot"
# For 100 examples. `few_shot.py` suits these and the lengths to the data.
_FEW_SHOT = {"batch_size": 8, "steps": 40, "learning_rate": 3e-3, "schedule": "linear"}
_FROM_NOTHING_RATE = 0.01
_ADAMW_RATE = 1e-4

INPUT_TOKENS, TARGET_TOKENS = 512, 128


def preset_values(
    known: KnownDataset | None, preset: str, *, few: bool, pretrained: bool, optimizer: str
) -> dict[str, Any]:
    values = USUAL_TRAINING | _FEW_EXAMPLES | {"best_checkpoints": 1, "optimizer": optimizer}
    tiny = preset.endswith("tiny")
    if known and not few:
        values |= {"learning_rate": known.learning_rate, "steps": known.steps}
    if tiny:
        values |= _TINY
    if preset == FEW_SHOT:
        values |= _FEW_SHOT
    if not pretrained:
        values["learning_rate"] = _FROM_NOTHING_RATE
    if optimizer != "adafactor":
        values["learning_rate"] = _ADAMW_RATE * (10 if tiny else 3 if preset == FEW_SHOT else 1)
    return values


def defaults_by_case() -> dict[str, dict[str, Any]]:
    """What the help shows: the usual defaults, and each case that has others."""
    usual = preset_values(None, "base", few=False, pretrained=True, optimizer="adafactor")
    usual |= {"input_tokens": INPUT_TOKENS, "target_tokens": TARGET_TOKENS, "min_tokens": 0, "limited_recall": False}
    usual |= dict.fromkeys(("beams", "alpha", "length_penalty", "block_trigrams", "prefix"), "the model's own")
    usual |= {"validation_examples": 1000, "validate_every": "a twentieth of the steps, from 20 to 1000"}
    usual |= {"warmup_steps": "a tenth of the steps, at most 10000", "sentences": "as many as LEAD", "windows": False}
    usual |= {"preset": "base", "cut": False}
    known: dict[str, Any] = {"beams": 8, "length_penalty": "paper", "cut": True}
    known |= {name: _range_in_catalog(name) for name in ("input_tokens", "target_tokens", "alpha")}
    bertsum = {kind: training_values(kind, tiny=False, few=False, adafactor=False) for kind in ("-ext", "-abs")}
    for kind, values in bertsum.items():
        values |= {"warmup_steps": preset_of(kind).warmup, "block_trigrams": True}
    return {
        "": usual | {"optimizer": "that which trained --init, or adafactor", "language": "the model's own, or en"},
        "--folds with --init": {"preset": FEW_SHOT},
        "a known data set": known,
        "a known data set without --examples": {name: _range_in_catalog(name) for name in ("steps", "learning_rate")},
        "nyt": {"limited_recall": True},
        "--preset tiny": _TINY,
        "--preset few-shot": _FEW_SHOT
        | dict.fromkeys(("batch_size", "steps", "input_tokens", "target_tokens"), "fitted"),
        "a model from nothing": {"learning_rate": _FROM_NOTHING_RATE},
        "adamw or muon": {"learning_rate": _ADAMW_RATE},
        "--init": {"learning_rate": "at most what suits that model"},
        "--lora": LORA_TRAINING,
        "extractive BERTSUM": bertsum["-ext"],
        "abstractive BERTSUM": bertsum["-abs"] | decoding_values(None) | {"length_penalty": "paper"},
    }


def _range_in_catalog(name: str) -> str:
    values = [getattr(known, name) for known in KNOWN_DATASETS.values()]
    return f"{min(values)} to {max(values)}"
