"""What a transformers folder asks of `generate`. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from gapsum.model.config import given_in, special_token_ids
from gapsum.model.family import family_of

# T5Gemma 2 has 131,072 positions. Attention over so many does not fit in memory, so they are no default.
_MOST_DEFAULT_INPUT_TOKENS = 16_384
# Settings that change what `generate` writes and that gapsum lacks, each with the value at which it does nothing.
_NOT_HONOURED = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("do_sample", "renormalize_logits", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "forced_decoder_ids"), None),
    **dict.fromkeys(("force_words_ids", "stop_strings", "max_time", "watermarking_config"), None),
}
# What `generate` calls the settings whose origin is told.
_NAMES_IN_GENERATE = {
    "target_tokens": {"max_new_tokens", "max_length"},
    "min_tokens": {"min_new_tokens", "min_length"},
    "beams": {"num_beams"},
    "alpha": {"length_penalty"},
    "length_penalty": {"length_penalty", "num_beams"},
    "blocked_ngram": {"no_repeat_ngram_size"},
    "prefix": {"prefix"},
    "repetition_penalty": {"repetition_penalty"},
    "banned": {"bad_words_ids"},
    "suppressed": {"suppress_tokens"},
    "suppressed_first": {"begin_suppress_tokens"},
}


def inherited_decoding(folder: str) -> dict[str, Any]:
    """As the fields of `Decoding`."""
    config, generation = given_in(folder, "config.json"), given_in(folder, "generation_config.json")
    is_own = family_of(config).has_own_vocabulary
    own: dict[str, Any] = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0} if is_own else {}
    own |= special_token_ids(folder)
    # As in transformers, config.json has a say in the search only where generation_config.json is absent.
    own |= {key: value for key, value in config.items() if not generation or key == "prefix"}
    own |= config.get("task_specific_params", {}).get("summarization", {}) | generation
    start = own.get("decoder_start_token_id", own.get("bos_token_id"))
    if start is None or "eos_token_id" not in own:
        raise ValueError("they lack decoder_start_token_id or eos_token_id. Add them to generation_config.json.")
    inputs, targets = positions_of(config)
    usual = given_in(folder, "tokenizer_config.json").get("model_max_length", 1e30)  # Huge where it is not known.
    input_origin = "tokenizer_config.json" if usual < 1e6 and usual <= (inputs or usual) else "config.json"
    usual = int(usual) if usual < 1e6 else min(inputs or config.get("n_positions", 512), _MOST_DEFAULT_INPUT_TOKENS)
    most = own.get("max_new_tokens", own.get("max_length", 129) - 1)
    origins = {"input_tokens": input_origin} | {
        name: "generation_config.json" if keys & generation.keys() else "config.json"
        for name, keys in _NAMES_IN_GENERATE.items()
        if keys & own.keys()
    }
    values = {
        "input_tokens": min(usual, inputs or usual),
        "target_tokens": min(most, targets or most),
        "min_tokens": own.get("min_new_tokens", max(own.get("min_length", 0) - 1, 0)),
        "min_spares_short": True,
        "beams": own.get("num_beams", 1),
        "blocked_ngram": own.get("no_repeat_ngram_size", 0),
        "prefix": own.get("prefix", ""),
        "start_token": start,
        "end_tokens": _several(own["eos_token_id"]),
        "pad_token": own.get("pad_token_id"),
        "forced_first": own.get("forced_bos_token_id"),
        "forced_last": _several(own.get("forced_eos_token_id"))[0],
        "repetition_penalty": own.get("repetition_penalty", 1.0),
        "banned": own.get("bad_words_ids", ()),
        "suppressed": own.get("suppress_tokens", ()),
        "suppressed_first": own.get("begin_suppress_tokens", ()),
        "origins": origins,
        "ignored": tuple(key for key, neutral in _NOT_HONOURED.items() if own.get(key) and own[key] != neutral),
    }
    if is_own and "num_beams" not in own and "length_penalty" not in own:
        return values  # As `pretrain` exports it.
    alpha, stopping = float(own.get("length_penalty", 1.0)), own.get("early_stopping", False)
    return values | {"length_penalty": "transformers", "alpha": alpha, "early_stopping": stopping}


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list) else (value,)


def positions_of(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The most tokens that the encoder and the decoder can take; None with relative positions, as in T5."""

    def of(side: str) -> int | None:
        part = config[side] if isinstance(config.get(side), dict) else config
        part = part.get("text_config", part)  # T5Gemma 2's encoder also reads images.
        return part.get(f"max_{side}_position_embeddings") or part.get("max_position_embeddings")

    return of("encoder"), of("decoder")
