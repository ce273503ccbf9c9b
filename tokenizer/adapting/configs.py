"""Finds the token ids and the prefixes in a model's config files, and rewrites those files for a new vocabulary."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from gapsum.io import storage
from gapsum.model.search.decoding import DECODING_FILE

CONFIG_FILES = ("generation_config.json", DECODING_FILE, "config.json")

# Under these keys stands the id of a special token, or a list of them. The whole names are decoding.json's.
_SPECIAL_ENDINGS = ("_token_id", "_token_index")
_SPECIAL_KEYS = ("start_token", "end_tokens", "pad_token", "forced_first", "forced_last")
# Under these stands a list of forbidden tokens, or of forbidden sequences.
_FORBIDDEN_KEYS = (
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("banned", "suppressed", "suppressed_first"),
)


def read_configs(folder: str) -> dict[str, Any]:
    """Return the contents of the config files that a model's local folder has, by their names."""
    paths = {name: os.path.join(folder, name) for name in CONFIG_FILES}
    return {name: storage.read_json(path) for name, path in paths.items() if os.path.exists(path)}


def special_ids(configs: Mapping[str, Any]) -> set[int]:
    """Return the ids that the configs give a role, such as the decoder's first token."""
    values = [value for key, value in _entries(configs) if _names_special_tokens(key)]
    ids = (id for value in values for id in (value if isinstance(value, list) else [value]))
    return {id for id in ids if isinstance(id, int) and id >= 0}


def prefixes(configs: Mapping[str, Any]) -> list[str]:
    """Return the texts that the configs put before a document, such as T5's "summarize: "."""
    return [value for key, value in _entries(configs) if key == "prefix" and isinstance(value, str)]


def with_new_ids(config: Mapping[str, Any], new_ids: Mapping[int, int], size: int) -> dict[str, Any]:
    """Return a config for a vocabulary of `size` ids. `new_ids` has the new id of each old piece that remains."""

    def renumber(value: Any) -> Any:
        if isinstance(value, list):
            return [renumber(item) for item in value]
        return new_ids.get(value, value) if isinstance(value, int) else value

    def remains(item: int | list[int]) -> bool:
        return all(id in new_ids for id in (item if isinstance(item, list) else [item]))

    rewritten = {}
    for key, value in config.items():
        if isinstance(value, dict):  # T5Gemma has a section for each side.
            value = with_new_ids(value, new_ids, size)
        elif key == "vocab_size":
            value = size
        elif _names_special_tokens(key):
            value = renumber(value)
        elif key in _FORBIDDEN_KEYS and isinstance(value, list):
            value = renumber([item for item in value if remains(item)])
            if not value and key == "bad_words_ids":  # transformers refuses an empty list.
                continue
        rewritten[key] = value
    return rewritten


def _names_special_tokens(key: str) -> bool:
    return key.endswith(_SPECIAL_ENDINGS) or key in _SPECIAL_KEYS


def _entries(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the keys and values of a config and of all its sections."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _entries(value)
        else:
            yield key, value
