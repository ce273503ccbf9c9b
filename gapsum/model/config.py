"""These functions read and adjust the config files of a transformers model. They need no torch."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from gapsum.io import storage

T = TypeVar("T")

_SPECIAL_TOKEN_KEYS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
_MAIN_DROPOUT_KEYS = {"dropout", "dropout_rate", "hidden_dropout", "hidden_dropout_prob", "resid_pdrop"}
# A config.json that lacks `is_encoder_decoder` describes an encoder-decoder if it has one of these keys.
_DECODER_KEYS = ("decoder_layers", "num_decoder_layers", "decoder")
# CTranslate2's converter reads whether a block normalizes before its sublayers, and whether the embeddings are.
_CTRANSLATE2_NORM_KEYS = {
    "pegasus": {"normalize_before": True, "normalize_embedding": False},
    "bart": {"normalize_before": False, "normalize_embedding": True},
    "mbart": {"normalize_before": True, "normalize_embedding": True},
}
# transformers 4 reads the rotary base of each of ModernBERT's kinds of layer from a key of its own.
_MODERNBERT_ROTARY_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


def read_non_null_values(folder: str, file_name: str) -> dict[str, Any]:
    """Return the entries of a JSON file that are not null. A missing file has none."""
    path = os.path.join(folder, file_name)
    values = storage.read_json(path) if os.path.exists(path) else {}
    return {key: value for key, value in values.items() if value is not None}


def is_encoder_decoder(config: Mapping[str, Any]) -> bool:
    """Return whether a config describes both an encoder and a decoder."""
    if "model_type" not in config:
        return False
    if "is_encoder_decoder" in config:
        return bool(config["is_encoder_decoder"])
    return any(config.get(key) for key in _DECODER_KEYS)


def is_decoder_only(config: Mapping[str, Any]) -> bool:
    """Return whether a config describes a causal language model, alone or beside a tower that reads images.

    BERT and its like are encoders even if they were saved with a causal head.
    """
    model_type = config.get("model_type") or ""
    is_like_bert = "type_vocab_size" in config or ("bert" in model_type and not model_type.endswith("decoder"))
    if is_like_bert or is_encoder_decoder(config):
        return False
    heads: tuple[str, ...] = ("CausalLM", "LMHeadModel")
    if isinstance(config.get("text_config"), dict):
        heads += ("ForConditionalGeneration",)
    return any(name.endswith(heads) for name in config.get("architectures") or ())


def special_token_ids(folder: str) -> dict[str, Any]:
    """Return the ids of the start, end and padding tokens, under transformers' names.

    As in `generate`, generation_config.json overrides config.json, which overrides its own `decoder` section.
    """
    config = read_non_null_values(folder, "config.json")
    decoder_section = config["decoder"] if isinstance(config.get("decoder"), dict) else {}
    generation_config = read_non_null_values(folder, "generation_config.json")
    token_ids: dict[str, Any] = {}
    for values in (decoder_section, config, generation_config):
        token_ids |= {key: values[key] for key in _SPECIAL_TOKEN_KEYS if values.get(key) is not None}
    return token_ids


def dropout_options(config: Mapping[str, Any], dropout: float) -> dict[str, Any]:
    """Return the changes to a config that give the model this dropout rate.

    The main dropout is always set. The other kinds, such as attention's, are set only where the model uses them.
    """
    numbers = {key: value for key, value in config.items() if type(value) in (int, float)}
    rates = {key: value for key, value in numbers.items() if "dropout" in key or key.endswith("pdrop")}
    main_keys = rates.keys() & _MAIN_DROPOUT_KEYS
    if not main_keys:
        main_keys = set(rates)
    options: dict[str, Any] = {key: dropout for key, rate in rates.items() if rate or key in main_keys}

    # T5Gemma and EncoderDecoderModel have a section for each side, which transformers takes only whole.
    for section in ("encoder", "decoder", "text_config"):
        if isinstance(config.get(section), dict):
            options[section] = config[section] | dropout_options(config[section], dropout)

    # Layers must never be skipped, since ZeRO needs all ranks to run the same modules.
    return options | {key: 0.0 for key in config if key.endswith("layerdrop")}


def with_original_dropout(config: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `dropout_options`. The original rates tell a later run which kinds of dropout the model uses."""
    restored = dict(config)
    for key in dropout_options(original, 0.0):
        if isinstance(original[key], dict):
            restored[key] = with_original_dropout(config[key], original[key])
        else:
            restored[key] = original[key]
    return restored


def portable_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config that means the same to transformers 4.57, to transformers 5 and to CTranslate2.

    This adds the keys that transformers 5 leaves out of a config.json, and that the other two need.
    """
    model_type = config.get("model_type", "")
    portable = _with_rotary_bases(config) | _CTRANSLATE2_NORM_KEYS.get(model_type, {})
    if is_unscaled_t5(config):
        portable["tie_word_embeddings"] = False
    if model_type == "t5gemma" and config["decoder"].get("attn_logit_softcapping"):
        # transformers 4 would choose SDPA, which leaves out the capping of the attention scores.
        portable["attn_implementation"] = "eager"
    return portable


def is_unscaled_t5(config: Mapping[str, Any]) -> bool:
    """Return whether this is a T5 of version 1.1 or later, such as Flan-T5 or mT5, which does not scale its logits.

    transformers 5 marks every T5 as tied, and tells from the weights whether it is. transformers 4 believes the mark:
    it would scale the logits, and compute them with the embeddings in place of `lm_head.weight`.
    """
    return config.get("model_type") == "mt5" or config.get("scale_decoder_outputs") is False


def with_output_head(weights: Mapping[str, T], config: Mapping[str, Any]) -> dict[str, T]:
    """Return the weights to save, with the embeddings again as `lm_head.weight` if an unscaled T5 has no head.

    Such a T5 is saved as untied, so transformers 4 would fill a missing head with random numbers.
    """
    if weights and is_unscaled_t5(config) and "lm_head.weight" not in weights:
        return {**weights, "lm_head.weight": weights["shared.weight"]}
    return dict(weights)


def embedding_rows(config: Mapping[str, Any]) -> int | None:
    """Return how many ids have an embedding row, if the config says. Some configs have a section for each part."""
    return (config.get("decoder") or config.get("text_config") or config).get("vocab_size")


def _with_rotary_bases(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the rotary bases out of `rope_parameters`, which transformers 4 would silently replace by its default."""
    result = dict(config)
    for section in ("encoder", "decoder"):
        if isinstance(config.get(section), dict):
            result[section] = _with_rotary_bases(config[section])
    rope_parameters = config.get("rope_parameters") or {}
    if "rope_theta" in rope_parameters:
        result["rope_theta"] = rope_parameters["rope_theta"]
    if config.get("model_type") == "modernbert":
        for layer_type, key in _MODERNBERT_ROTARY_KEYS.items():
            if layer_type in rope_parameters:
                result[key] = rope_parameters[layer_type]["rope_theta"]
    return result
