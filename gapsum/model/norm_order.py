"""Keys that transformers has dropped from its configs, and that CTranslate2's converter still reads."""

from collections.abc import Mapping
from typing import Any

# Whether a block normalizes before its sublayers, and whether the embeddings are normalized.
_ORDERS = {"pegasus": (True, False), "bart": (False, True), "mbart": (True, True)}


def with_norm_order(config: Mapping[str, Any]) -> dict[str, Any]:
    order = _ORDERS.get(config.get("model_type", ""), ())
    return {**config, **dict(zip(("normalize_before", "normalize_embedding"), order, strict=False))}
