"""A student that starts with some of its teacher's decoder layers (Shleifer and Rush, 2020)."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_LAYER = re.compile(r"((?:^|\.)decoder\.(?:layers|block)\.)(\d+)(?=\.)")
_DEPTH_KEYS = ("decoder_layers", "num_decoder_layers")
# The paper's choices, by the teacher's depth and the student's, where they are not evenly spaced.
_PUBLISHED = {
    (12, 2): (0, 6),
    (12, 4): (0, 4, 8, 11),
    (6, 4): (0, 1, 3, 5),
    (16, 8): (0, 2, 4, 6, 8, 10, 12, 15),
}


def kept_layers(have: int, keep: int) -> tuple[int, ...]:
    """The first is always among them, since it holds T5's position bias."""
    return _PUBLISHED.get((have, keep)) or tuple(round(n * (have - 1) / max(keep - 1, 1)) for n in range(keep))


def with_decoder_layers(weights: Mapping[str, T], have: int, keep: int) -> dict[str, T]:
    """By transformers' names."""
    places = {old: new for new, old in enumerate(kept_layers(have, keep))}
    return {
        _LAYER.sub(lambda it: f"{it[1]}{places[int(it[2])]}", name): tensor
        for name, tensor in weights.items()
        if not (found := _LAYER.search(name)) or int(found[2]) in places
    }


def decoder_depth(config: Mapping[str, Any]) -> tuple[str, int] | None:
    """The key in a stock model's config, and its value. The first T5s name only one depth for both sides."""
    if config.get("model_type") in ("t5", "mt5"):
        return "num_decoder_layers", config.get("num_decoder_layers") or config["num_layers"]
    return next(((key, config[key]) for key in _DEPTH_KEYS if config.get(key)), None)
