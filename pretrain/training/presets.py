"""Pretraining presets. `base`, `large` and `mixed` are the paper's; `tiny` suits a laptop and `small` one GPU.

Each `modern-` preset has the data and about the FLOPs of its namesake, with another model and another way to train it.
"""

from typing import Any

_COMMON = {
    "optimizer": "adafactor",
    "learning_rate": 0.01,
    "ratio": (0.3,),
    "kept_share": 0.0,
    "score_noise": 0.0,
}
_LARGE = _COMMON | {"size": "large", "batch_size": 8192, "steps": 500_000, "ratio": (0.45,), "kept_share": 0.2}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _COMMON | {"size": "tiny", "batch_size": 16, "steps": 2000, "kept_share": 0.5, "learning_rate": 0.03},
    "small": _COMMON | {"size": "small", "batch_size": 256, "steps": 100_000, "kept_share": 0.2},
    "base": _COMMON | {"size": "base", "batch_size": 256, "steps": 500_000},
    "large": _LARGE,
    "mixed": _LARGE | {"steps": 1_500_000, "ratio": (0.15, 0.45), "kept_share": 0.1, "score_noise": 0.04},
}

_MODERN = {
    "optimizer": "muon",
    "schedule": "wsd",
    "dropout": 0.0,
    "weight_decay": 0.1,
    "clip_norm": 1.0,
    "skip_spikes": True,
}
PRESETS |= {
    f"modern-{name}": PRESETS[name] | _MODERN | {"size": f"modern-{name}"}
    for name in ("tiny", "small", "base", "large")
}

# Adafactor's rates are relative to each tensor's size. The others' are absolute, and so fall with the model's size.
_RATES = {
    "adamw": {"tiny": 2e-3, "small": 5e-4, "base": 3e-4, "large": 2e-4},
    "muon": {"tiny": 8e-3, "small": 2e-3, "base": 1e-3, "large": 1e-3},
}


def preset_values(name: str, optimizer: str | None = None) -> dict[str, Any]:
    """With the rate that suits the optimizer."""
    values = PRESETS[name]
    rates = _RATES.get(optimizer or values["optimizer"])
    return values | {"learning_rate": rates[values["size"].removeprefix("modern-")]} if rates else dict(values)
