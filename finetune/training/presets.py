"""Fine-tuning's default batch, rate and steps."""

from typing import Any

from finetune.data.catalog import Known

# The paper's low-resource protocol, which also suits a user's own set of unknown size.
_FEW_EXAMPLES = {"optimizer": "adafactor", "batch_size": 256, "learning_rate": 5e-4, "steps": 2000}
# Adafactor's rate is relative to each tensor's size. The paper's rates would barely move a small or an untrained model.
_TINY = {"batch_size": 32, "learning_rate": 5e-3, "steps": 1000}
_FROM_NOTHING_RATE = 0.01
_ADAMW_RATE = 1e-4

INPUT_TOKENS, TARGET_TOKENS = 512, 128


def preset_values(known: Known | None, preset: str, *, few: bool, pretrained: bool, adamw: bool) -> dict[str, Any]:
    values = _FEW_EXAMPLES | {"best_checkpoints": 1}
    if known and not few:
        values |= {"learning_rate": known.learning_rate, "steps": known.steps}
    if preset == "tiny":
        values |= _TINY
    if not pretrained:
        values["learning_rate"] = _FROM_NOTHING_RATE
    if adamw:
        values["learning_rate"] = _ADAMW_RATE * (10 if preset == "tiny" else 1)
    return values
