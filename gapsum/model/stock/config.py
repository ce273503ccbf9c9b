"""Reads what the config files of any transformers encoder-decoder say about its tokens. Needs no torch."""

import os
from typing import Any

from gapsum.io import storage

_TOKEN_KEYS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")


def given_in(folder: str, name: str) -> dict[str, Any]:
    """Return the keys of a JSON file that have a value. A missing file has none."""
    path = os.path.join(folder, name)
    values = storage.read_json(path) if os.path.exists(path) else {}
    return {key: value for key, value in values.items() if value is not None}


def special_token_ids(folder: str) -> dict[str, Any]:
    """Return the ids of the start, end and padding tokens, under transformers' names.

    As in `generate`, generation_config.json overrides config.json, which overrides its own `decoder` section.
    """
    config = given_in(folder, "config.json")
    decoder = config["decoder"] if isinstance(config.get("decoder"), dict) else {}
    sources = decoder, config, given_in(folder, "generation_config.json")
    return {key: source[key] for source in sources for key in _TOKEN_KEYS if source.get(key) is not None}
