"""The learning rates that suit a start from trained weights. Needs no torch.

The presets' rates are for random weights, or for one model of one paper, and can undo what a model has learnt.
docs/reference/scores.md has the measurements behind this table.
"""

from gapsum.model.resolve import Model, resolve_model

_SMALL_HIDDEN_SIZE = 256
# Adafactor's rate is relative to each tensor's size. Those of AdamW and Muon are absolute, so T5, whose weights are
# several times as large as other models', takes higher ones.
MAX_DEFAULT_LEARNING_RATES = {
    "small": {"adafactor": 5e-3, "adamw": 1e-3, "muon": 1e-3},
    "t5": {"adafactor": 3e-3, "adamw": 3e-4, "muon": 3e-4},
    "other": {"adafactor": 1e-3, "adamw": 3e-5, "muon": 1e-4},
}
_T5_TYPES = ("t5", "mt5", "umt5", "longt5")


def max_default_learning_rate(init: str, optimizer: str) -> float:
    """Return the highest learning rate that is a default for training all the weights of this model."""
    return MAX_DEFAULT_LEARNING_RATES[_row_of(resolve_model(init))][optimizer]


def _row_of(model: Model) -> str:
    """Return the model's key in `MAX_DEFAULT_LEARNING_RATES`."""
    encoder = model.config.get("encoder") or model.config  # Some configs have a section for each side.
    hidden_size = encoder.get("d_model") or encoder.get("hidden_size")
    if hidden_size and hidden_size <= _SMALL_HIDDEN_SIZE:
        return "small"
    return "t5" if model.model_type in _T5_TYPES else "other"
