"""Keys that transformers 5 leaves out of a config.json, and that other readers of a saved folder need."""

from collections.abc import Mapping
from typing import Any

# For CTranslate2's converter: whether a block normalizes before its sublayers, and whether the embeddings are.
_NORM_ORDERS = {"pegasus": (True, False), "bart": (False, True), "mbart": (True, True)}
# ModernBERT's kinds of layer, and the keys under which transformers 4 reads their rotary bases.
_ROTARY_BASE_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


def portable_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config that means the same to transformers 4.57, to transformers 5 and to CTranslate2."""
    order = _NORM_ORDERS.get(config.get("model_type", ""), ())
    portable = _with_rotary_bases(config) | dict(zip(("normalize_before", "normalize_embedding"), order, strict=False))
    if is_unscaled_t5(config):
        portable["tie_word_embeddings"] = False
    if config.get("model_type") == "t5gemma" and config["decoder"].get("attn_logit_softcapping"):
        # transformers 4 would choose SDPA, which leaves out the capping of the attention scores.
        portable["attn_implementation"] = "eager"
    return portable


def is_unscaled_t5(config: Mapping[str, Any]) -> bool:
    """Return whether this is a T5 of version 1.1 or later, such as Flan-T5 or mT5, which does not scale its logits.

    transformers 5 marks every T5 as tied, and tells from the weights whether it is. transformers 4 believes the mark:
    it would scale the logits, and compute them with the embeddings in place of `lm_head.weight`.
    """
    return config.get("model_type") == "mt5" or config.get("scale_decoder_outputs") is False


def _with_rotary_bases(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 does not read `rope_parameters`, and would take its default base in silence."""
    result = dict(config)
    for side in ("encoder", "decoder"):
        if isinstance(config.get(side), dict):
            result[side] = _with_rotary_bases(config[side])
    rotary = config.get("rope_parameters") or {}
    if "rope_theta" in rotary:
        result["rope_theta"] = rotary["rope_theta"]
    if config.get("model_type") == "modernbert":
        result |= {key: rotary[kind]["rope_theta"] for kind, key in _ROTARY_BASE_KEYS.items() if kind in rotary}
    return result
