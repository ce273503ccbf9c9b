"""Translates between `Decoding` and what a transformers folder asks of `generate`. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from gapsum.model.config import read_non_null_values, special_token_ids
from gapsum.model.resolve import Model
from gapsum.model.search.decoding import OPTIONS, Decoding

# The options that mean the same in `generate`, each with its key there.
_TRANSFORMERS_KEYS = {
    option.name: option.metadata["transformers_key"] for option in OPTIONS if option.metadata["transformers_key"]
}
# The options that are computed from other keys. A file that has one of those keys is the option's origin.
_DERIVED_FROM = {
    "target_tokens": {"max_new_tokens", "max_length"},
    "min_tokens": {"min_new_tokens", "min_length"},
    "alpha": {"length_penalty"},
    "length_penalty": {"length_penalty", "num_beams"},
    "prefix": {"prefix"},
}
# The keys that change what `generate` writes and that gapsum lacks, each with the value at which it does nothing.
_UNSUPPORTED_KEYS = {
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "do_sample": False,
    "renormalize_logits": False,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "forced_decoder_ids": None,
    "force_words_ids": None,
    "stop_strings": None,
    "max_time": None,
    "watermarking_config": None,
}
# The keys that a config.json may give for the search.
_SEARCH_KEYS = ("max_length", "min_length", "num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size")
# The special tokens of a vocabulary from `gapsum tokenizer train`.
_OWN_VOCABULARY_TOKENS = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_DEFAULT_TARGET_TOKENS = 128
# A tokenizer that does not know its model's window gives a `model_max_length` far above this.
_UNKNOWN_LENGTH = 1e6
# T5Gemma 2 has 131,072 positions. Attention over so many does not fit in memory, so they are no default.
_MAX_DEFAULT_INPUT_TOKENS = 16_384


# From transformers


def decoding_from_transformers(model: Model) -> Decoding:
    """Return the decoding that a model's config.json, generation_config.json and tokenizer ask for."""
    config = read_non_null_values(model.folder, "config.json")
    generation = read_non_null_values(model.folder, "generation_config.json")
    merged = _merge_generation_keys(model, config, generation)
    start_token = merged.get("decoder_start_token_id", merged.get("bos_token_id"))
    if start_token is None or "eos_token_id" not in merged:
        raise ValueError("they lack decoder_start_token_id or eos_token_id. Add them to generation_config.json.")

    encoder_limit, decoder_limit = max_positions(config)
    input_tokens, origin_of_input_tokens = _default_window(model.folder, config, encoder_limit)
    # `max_length` and `min_length` count the start token.
    max_length = merged.get("max_length", _DEFAULT_TARGET_TOKENS + 1)
    min_length = merged.get("min_length", 0)
    target_tokens = merged.get("max_new_tokens", max_length - 1)
    min_tokens = merged.get("min_new_tokens", max(min_length - 1, 0))
    if decoder_limit:
        target_tokens = min(target_tokens, decoder_limit)
    ignored = [key for key, neutral in _UNSUPPORTED_KEYS.items() if merged.get(key) and merged[key] != neutral]

    values = {name: merged[key] for name, key in _TRANSFORMERS_KEYS.items() if key in merged}
    # A model from `gapsum pretrain` says nothing of a search, and keeps the paper's length penalty.
    if not model.family.has_own_vocabulary or "num_beams" in merged or "length_penalty" in merged:
        values["length_penalty"] = "transformers"
        values["alpha"] = float(merged.get("length_penalty", 1.0))
        values["early_stopping"] = merged.get("early_stopping", False)
    return Decoding(
        **values,
        input_tokens=input_tokens,
        target_tokens=target_tokens,
        min_tokens=min_tokens,
        min_spares_short=True,
        prefix=merged.get("prefix", ""),
        start_token=start_token,
        end_tokens=_as_tuple(merged["eos_token_id"]),
        pad_token=merged.get("pad_token_id"),
        forced_last=_as_tuple(merged.get("forced_eos_token_id"))[0],
        ignored=tuple(ignored),
        origins={"input_tokens": origin_of_input_tokens} | _origins(merged, generation),
    )


def max_positions(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Return the most tokens that the encoder and the decoder can take; None with relative positions, as in T5."""

    def limit_of(side: str) -> int | None:
        section = config[side] if isinstance(config.get(side), dict) else config
        section = section.get("text_config", section)  # T5Gemma 2's encoder also reads images.
        return section.get(f"max_{side}_position_embeddings") or section.get("max_position_embeddings")

    return limit_of("encoder"), limit_of("decoder")


def _merge_generation_keys(model: Model, config: Mapping[str, Any], generation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of all the model's files in one dict, with each file overriding those before it."""
    merged: dict[str, Any] = dict(_OWN_VOCABULARY_TOKENS) if model.family.has_own_vocabulary else {}
    merged |= special_token_ids(model.folder)
    # As in transformers, config.json has a say in the search only where generation_config.json is absent.
    if not generation:
        merged |= config
    elif "prefix" in config:
        merged["prefix"] = config["prefix"]
    merged |= config.get("task_specific_params", {}).get("summarization", {})
    merged |= generation
    return merged


def _default_window(folder: str, config: Mapping[str, Any], encoder_limit: int | None) -> tuple[int, str]:
    """Return how many tokens of a document the model reads by default, and the file that says so."""
    tokenizer_limit = read_non_null_values(folder, "tokenizer_config.json").get("model_max_length", _UNKNOWN_LENGTH)
    if tokenizer_limit >= _UNKNOWN_LENGTH:
        positions = encoder_limit or config.get("n_positions", 512)
        return min(positions, _MAX_DEFAULT_INPUT_TOKENS), "config.json"
    if encoder_limit and encoder_limit < tokenizer_limit:
        return encoder_limit, "config.json"
    return int(tokenizer_limit), "tokenizer_config.json"


def _origins(merged: Mapping[str, Any], generation: Mapping[str, Any]) -> dict[str, str]:
    """Return, for each option that the model's files give, the name of the file that decides it."""
    keys_by_option = {name: {key} for name, key in _TRANSFORMERS_KEYS.items()} | _DERIVED_FROM
    return {
        name: "generation_config.json" if keys & generation.keys() else "config.json"
        for name, keys in keys_by_option.items()
        if keys & merged.keys()
    }


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the token ids of a key that may give one or a list."""
    return tuple(value) if isinstance(value, list) else (value,)


# To transformers


def generation_config(decoding: Decoding) -> dict[str, Any]:
    """Return the same settings for `generate`, which knows only its own length penalty."""
    end_tokens = decoding.end_tokens
    config: dict[str, Any] = {
        "eos_token_id": end_tokens[0] if len(end_tokens) == 1 else list(end_tokens),
        "pad_token_id": decoding.pad_token,
        "num_beams": decoding.beams,
    }
    if decoding.prompt is None:
        config |= _encoder_decoder_keys(decoding)
    else:  # `generate` would count the prompt in `max_length`, and in every rule against repetition.
        config |= {"max_new_tokens": decoding.target_tokens, "min_new_tokens": decoding.min_tokens or None}
    if decoding.beams > 1:
        config |= {"length_penalty": decoding.alpha, "early_stopping": decoding.early_stopping}
    return {key: value for key, value in config.items() if value is not None}


def _encoder_decoder_keys(decoding: Decoding) -> dict[str, Any]:
    """Return the lengths, which count the start token, and the rules about single tokens."""
    config: dict[str, Any] = {
        "decoder_start_token_id": decoding.start_token,
        "forced_eos_token_id": decoding.forced_last,
        "max_length": decoding.target_tokens + 1,
        "min_length": decoding.min_tokens + 1 if decoding.min_tokens else 0,
        # This is written even at its default, since it must override a config.json.
        "no_repeat_ngram_size": decoding.blocked_ngram,
    }
    defaults = Decoding()
    for name, key in _TRANSFORMERS_KEYS.items():
        if getattr(decoding, name) != getattr(defaults, name):
            config[key] = _tuples_to_lists(getattr(decoding, name))
    return config


def config_with_decoding(config: Mapping[str, Any], decoding: Decoding) -> dict[str, Any]:
    """Return a config.json whose prefix and search are these, and not those of the model that it began as."""
    if decoding.prompt is not None:  # transformers reads such keys only for encoder-decoders.
        return dict(config)
    search = {key: value for key, value in generation_config(decoding).items() if key in _SEARCH_KEYS}
    kept = {key: value for key, value in config.items() if key not in (*_SEARCH_KEYS, "prefix")}
    return kept | {"task_specific_params": {"summarization": search | {"prefix": decoding.prefix}}}


def _tuples_to_lists(value: Any) -> Any:
    """Return a value with lists in place of its tuples, which `generate` refuses."""
    return [_tuples_to_lists(item) for item in value] if isinstance(value, tuple) else value
