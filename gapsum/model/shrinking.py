"""A student model starts with some of its teacher's decoder layers (Shleifer and Rush, 2020). This needs no torch."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# This finds the layer's index in the name of a decoder's weight.
_DECODER_LAYER = re.compile(r"(?:^|\.)decoder\.(?:layers|block)\.(?P<index>\d+)\.")
# For these depths of teacher and student, the paper's choice of layers is not evenly spaced.
_PUBLISHED_LAYERS = {
    (12, 2): (0, 6),
    (12, 4): (0, 4, 8, 11),
    (6, 4): (0, 1, 3, 5),
    (16, 8): (0, 2, 4, 6, 8, 10, 12, 15),
}


class DecoderDepth(NamedTuple):
    """A transformers config gives the number of its decoder's `layers` under this `key`."""

    key: str
    layers: int


def decoder_depth(config: Mapping[str, Any]) -> DecoderDepth | None:
    """Return the decoder's depth in a transformers config, or None if the config has no known key for it."""
    if config.get("model_type") in ("t5", "mt5"):
        # The first T5 models name only one depth for both sides.
        return DecoderDepth("num_decoder_layers", config.get("num_decoder_layers") or config["num_layers"])
    for key in ("decoder_layers", "num_decoder_layers"):
        if config.get(key):
            return DecoderDepth(key, config[key])
    return None


def kept_layers(teacher_depth: int, student_depth: int) -> tuple[int, ...]:
    """Return the indices of the layers to keep. The first is always among them, since it holds T5's position bias."""
    if (teacher_depth, student_depth) in _PUBLISHED_LAYERS:
        return _PUBLISHED_LAYERS[teacher_depth, student_depth]
    intervals = max(student_depth - 1, 1)
    return tuple(round(index * (teacher_depth - 1) / intervals) for index in range(student_depth))


def shrink_decoder(state_dict: Mapping[str, T], teacher_depth: int, student_depth: int) -> dict[str, T]:
    """Return a state dict with only the kept decoder layers, which are numbered anew from 0."""
    new_indices = {old: new for new, old in enumerate(kept_layers(teacher_depth, student_depth))}
    shrunk = {}
    for name, tensor in state_dict.items():
        layer = _DECODER_LAYER.search(name)
        if layer is None:
            shrunk[name] = tensor
        elif int(layer["index"]) in new_indices:
            new_index = new_indices[int(layer["index"])]
            start, end = layer.span("index")
            shrunk[f"{name[:start]}{new_index}{name[end:]}"] = tensor
    return shrunk
