"""Decides the `Decoding` that is in force, and reads, saves and describes it. Needs no torch.

There are three sources, and each overrides those before it:

1. The model's own values, from `read_decoding`: its decoding.json, or else its transformers files. A pretrained
   model's decoding.json is partial, and adds only the gap marks, the language and any prompt to those files.
2. A preset. Only fine-tuning has one, for its data set or for BERTSUM.
3. The flags.

`resolve_decoding` joins them. The result notes in `origins` which source gave each value.
"""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from finetune.models.bertsum.design import BertsumDesign
from finetune.models.decoder_only import default_decoding, within_shared_positions
from finetune.models.generation_config import decoding_from_transformers, generation_config, max_positions
from finetune.models.settings import CHUNKED_INPUT_TOKENS, DecodingSettings, GenerationSettings
from gapsum.commands.settings import flag_of
from gapsum.io import formats, storage
from gapsum.model.config import embedding_rows, read_non_null_values
from gapsum.model.resolve import Model, ModelKind
from gapsum.model.search.decoding import DECODING_FILE, OPTIONS, PARTIAL_KEY, Decoding, option_applies
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

# Two origins of a value, worded to follow "from" in the line that `describe_decoding` returns.
DEFAULTS_ORIGIN = "gapsum's defaults"
_FLAGS_ORIGIN = "flags"
_FLAG_NAMES = tuple(field.name for field in dataclasses.fields(DecodingSettings))


class DecodingPreset(NamedTuple):
    """Values for some fields of `Decoding`, and the name under which the user is told of them."""

    name: str
    values: Mapping[str, Any]


def resolve_decoding(
    model_decoding: Decoding, flags: GenerationSettings, preset: DecodingPreset | None = None
) -> Decoding:
    """Return the model's own decoding, overridden by the preset and then by the flags."""
    _refuse_flags_of_other_models(model_decoding, flags)
    decoding = model_decoding
    if preset:
        decoding = decoding.with_values(preset.values, origin=preset.name)
    decoding = decoding.with_values(_values_from_flags(flags, decoding), origin=_FLAGS_ORIGIN)
    if 2 * decoding.gap_marks > decoding.encoder_positions:
        raise GapsumError(
            f"--gap-marks is {decoding.gap_marks}, which is over half of the {decoding.encoder_positions} tokens that "
            f"the encoder reads at once. Give {decoding.encoder_positions // 2} or fewer."
        )
    return decoding


def _refuse_flags_of_other_models(model_decoding: Decoding, flags: GenerationSettings) -> None:
    """Raise for a flag that needs a decoder-only model if this is none, or the other way round."""
    if model_decoding.prompt is None:
        if flags.prompt is not None:
            raise GapsumError(
                "--prompt does not apply to this model, which is not decoder-only. "
                "Give --prefix for text before each document."
            )
        return
    remedies = {"prefix": "Give --prompt", "chunk_tokens": "Raise --input-tokens"}
    for name, remedy in remedies.items():
        if getattr(flags, name):
            raise GapsumError(f"{flag_of(name)} does not apply to a decoder-only model. {remedy} instead.")


def _values_from_flags(flags: GenerationSettings, before: Decoding) -> dict[str, Any]:
    """Return the values that the flags give, and those that must change with them."""
    values = {name: getattr(flags, name) for name in _FLAG_NAMES if getattr(flags, name, None) is not None}
    if "block_trigrams" in values:
        values["blocked_ngram"] = 3 if values.pop("block_trigrams") else 0

    if flags.chunk_tokens and not before.chunk_tokens:  # Chunks are switched on, to read long documents.
        values.setdefault("input_tokens", CHUNKED_INPUT_TOKENS)
    elif flags.chunk_tokens == 0 and before.chunk_tokens:  # They are switched off, so the window is one chunk.
        values.setdefault("input_tokens", before.chunk_tokens)

    target_tokens = values.get("target_tokens", before.target_tokens)
    if flags.min_tokens is not None:
        if flags.min_tokens >= target_tokens:
            raise GapsumError(f"--min-tokens ({flags.min_tokens}) must be below --target-tokens ({target_tokens}).")
        values["min_spares_short"] = False
    elif flags.target_tokens is not None and before.min_tokens >= target_tokens:
        values["min_tokens"] = 0  # Otherwise every summary would break off in mid-sentence.
    return values


def within_positions(decoding: Decoding, flags: GenerationSettings, model: Model) -> Decoding:
    """Return the decoding as the model's positions allow it, or raise for lengths that it has no positions for.

    gapsum's own families gain positions as needed.
    """
    if model.family.architecture:
        return decoding
    if model.kind is ModelKind.DECODER_ONLY:
        return within_shared_positions(decoding, flags, model)
    design = BertsumDesign.of_model(model)
    if design is None:
        encoder_limit, decoder_limit = max_positions(model.config)
    else:  # BERTSUM's decoder has sinusoids, and so no limit.
        encoder_limit, decoder_limit = design.positions, None

    def require_within_limit(flag: str, tokens: int, limit: int | None, other_remedy: str = "") -> None:
        if limit is not None and tokens > limit:
            raise GapsumError(
                f"{flag} is {tokens}, but {model.name} has {limit} positions. Give {limit} or fewer{other_remedy}."
            )

    if decoding.encoder_positions == decoding.input_tokens:
        require_within_limit("--input-tokens", decoding.input_tokens, encoder_limit, ", or --chunk-tokens")
    else:
        require_within_limit("--chunk-tokens", decoding.chunk_tokens, encoder_limit)
    require_within_limit("--target-tokens", decoding.target_tokens, decoder_limit)
    return decoding


# Reading and saving


def read_decoding(model: Model) -> Decoding:
    """Return the model's own decoding: that in its decoding.json, or else what its other files ask of `generate`."""
    folder = model.folder
    path = os.path.join(folder, DECODING_FILE)
    try:
        decoding = _read_decoding_file(path, model) if os.path.exists(path) else _stock_decoding(model)
        vocabulary_size = embedding_rows(read_non_null_values(folder, "config.json")) or math.inf
        _check_values(decoding, vocabulary_size)
        if (decoding.prompt is None) == _is_decoder_only(model):
            raise ValueError("a decoder-only model needs a prompt, and no other model has one.")
    except (GapsumError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise GapsumError(f"The decoding settings in {folder} cannot be used: {error}") from error
    return decoding


def save_decoding(decoding: Decoding, folder: str) -> None:
    """Write decoding.json, and beside it a generation_config.json for transformers."""
    storage.write_json(storage.join(folder, DECODING_FILE), formats.DECODING.header | decoding.option_values())
    storage.write_json(storage.join(folder, "generation_config.json"), generation_config(decoding))


def _read_decoding_file(path: str, model: Model) -> Decoding:
    """Read a decoding.json. Users may edit it, so a key may be left out, and a misspelt one raises."""
    stored = formats.DECODING.read(path)
    values = {key: value for key, value in stored.items() if key not in formats.DECODING.header}
    has_stock_defaults = values.pop(PARTIAL_KEY, False) or _is_decoder_only(model)
    defaults = _stock_decoding(model) if has_stock_defaults else Decoding()
    return defaults.with_values(values, origin=DECODING_FILE)


def _stock_decoding(model: Model) -> Decoding:
    """Return the decoding that the model has by its transformers files alone."""
    return default_decoding(model) if _is_decoder_only(model) else decoding_from_transformers(model)


def _is_decoder_only(model: Model) -> bool:
    return model.has_config and model.kind is ModelKind.DECODER_ONLY


def _check_values(decoding: Decoding, vocabulary_size: float) -> None:
    """Raise for a value from a file that the search cannot use."""
    DecodingSettings(**{name: getattr(decoding, name) for name in _FLAG_NAMES})  # This checks types and ranges.
    if not decoding.repetition_penalty > 0:
        raise ValueError(f"repetition_penalty must be above 0, not {decoding.repetition_penalty}.")
    for word in decoding.banned:
        if not word or not all(type(token) is int and 0 <= token < vocabulary_size for token in word):
            raise ValueError("each banned word (bad_words_ids) must be a list of the model's token ids.")
    if not all(type(token) is int for token in decoding.suppressed + decoding.suppressed_first):
        raise ValueError("suppressed tokens must be token ids.")


# Messages


def describe_decoding(decoding: Decoding, *, extracts: bool) -> str:
    """Return one line with the options that are in force, grouped by where they came from."""
    by_origin = defaultdict(list)
    for option in OPTIONS:
        name = option.name
        if option.metadata["shown"] and option_applies(name, extracts=extracts) and _is_worth_showing(decoding, name):
            origin = decoding.origins.get(name, DEFAULTS_ORIGIN)
            by_origin[origin].append(f"{name.replace('_', '-')} {_shown_value(decoding, name)}")
    sections = [f"from {origin}: {', '.join(options)}" for origin, options in by_origin.items()]
    return "Decoding " + "; ".join(sections)


def warn_of_ignored_settings(decoding: Decoding, model_name: str) -> None:
    """Warn of the settings in the model's files that gapsum does not follow."""
    if decoding.ignored:
        warn(f"gapsum does not follow these generation settings of {model_name}: {', '.join(decoding.ignored)}.")


def _is_worth_showing(decoding: Decoding, name: str) -> bool:
    """Return whether an option has any effect, or a flag has switched it off."""
    if name in ("alpha", "length_penalty") and decoding.beams == 1:
        return False
    if name == "repetition_penalty":
        return decoding.repetition_penalty != 1
    return bool(getattr(decoding, name)) or decoding.origins.get(name) == _FLAGS_ORIGIN


def _shown_value(decoding: Decoding, name: str) -> str:
    """Return an option's value as the user sees it. A list of tokens is only counted."""
    value = getattr(decoding, name)
    if isinstance(value, tuple):
        return f"{len(value):,} in all"
    if name in ("prefix", "prompt"):
        return repr(value)
    if name == "min_tokens" and value and decoding.min_spares_short:
        return f"{value} (not for documents under {2 * value} tokens)"
    return str(value)
