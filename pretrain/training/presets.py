"""Pretraining presets. `base`, `large` and `mixed` are the paper's; `tiny` suits a laptop and `small` one GPU."""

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

# The presets' rates are Adafactor's, which are relative to each tensor's size. AdamW's are absolute.
ADAMW_RATES = {"tiny": 2e-3, "small": 5e-4, "base": 3e-4, "large": 2e-4}
