"""The five systems' sizes, schedules and decoding. Needs no torch."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from finetune.data.catalog import KnownDataset

SystemName = Literal["seq2seq", "bertsum-ext", "bertsum-abs", "bertsum-ext-abs", "transformer-ext", "transformer-abs"]

DEFAULT_ENCODER = "google-bert/bert-base-uncased"
HEADS, FEED_FORWARD = 8, 2048


@dataclass(frozen=True)
class BertsumPreset:
    """The paper's rate is r * min(step^-0.5, step * warmup^-1.5), which is highest at r / √warmup."""

    extracts: bool
    steps: int
    rate: float
    warmup: int
    validate_every: int
    untrained_hidden: int


EXTRACTIVE = BertsumPreset(True, 50_000, 2e-3, 10_000, 1000, 512)
ABSTRACTIVE = BertsumPreset(False, 200_000, 2e-3, 20_000, 2500, 768)
_DECODER_RATE, DECODER_WARMUP = 0.1, 10_000
# Adafactor's rates are relative to the size of the weights, which is about 0.05.
_ADAFACTOR_FACTOR = 20
_FEW_EXAMPLES_STEPS = 2000

_DECODING: dict[str, dict[str, Any]] = {
    "cnn_dailymail": {"alpha": 0.95, "min_tokens": 50, "target_tokens": 200},
    "nyt": {"alpha": 0.95, "min_tokens": 50, "target_tokens": 200, "input_tokens": 800},
    "xsum": {"alpha": 0.9, "min_tokens": 20, "target_tokens": 100},
}


def preset_of(system: str) -> BertsumPreset:
    return EXTRACTIVE if system.endswith("-ext") else ABSTRACTIVE


def is_pretrained(system: str) -> bool:
    return system.startswith("bertsum-")


def training_values(system: str, *, tiny: bool, few: bool, adafactor: bool) -> dict[str, Any]:
    kind, factor = preset_of(system), _ADAFACTOR_FACTOR if adafactor else 1
    rate = kind.rate / math.sqrt(kind.warmup)
    if tiny:
        rate = 1e-4 if is_pretrained(system) else 5e-4
    return {
        "optimizer": "adamw",
        "batch_size": 16 if tiny else 36,
        "steps": 1000 if tiny else _FEW_EXAMPLES_STEPS if few else kind.steps,
        "learning_rate": factor * rate,
        "best_checkpoints": 3,
    }


def default_decoder_learning_rate(adafactor: bool) -> float:
    return (_ADAFACTOR_FACTOR if adafactor else 1) * _DECODER_RATE / math.sqrt(DECODER_WARMUP)


def decoding_values(known: KnownDataset | None) -> dict[str, Any]:
    # Early in training the end token is the likeliest first one, so one token is asked for.
    values = {"input_tokens": 512, "min_tokens": 1, "target_tokens": 128, "beams": 5, "alpha": 0.8, "blocked_ngram": 3}
    if known is None:
        return values
    return values | {"target_tokens": known.target_tokens, "alpha": known.alpha} | _DECODING.get(known.name, {})


def untrained_sizes(system: str, tiny: bool) -> dict[str, int]:
    """As a `BertConfig` names them."""
    layers, hidden, width = (2, 128, 512) if tiny else (6, preset_of(system).untrained_hidden, FEED_FORWARD)
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": 4 if tiny else HEADS,
    }
