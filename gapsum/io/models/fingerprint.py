"""Hashes a model's files, so that a job notices when the model has changed since the job began."""

import fnmatch
import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gapsum.io import storage
from gapsum.io.remote.retries import with_retries
from gapsum.io.tensor_file import checksum

# Users edit these by hand, so their values count and their layout does not.
_CONFIG_FILES = ("config.json", "generation_config.json", "decoding.json", "adapter_config.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("*vocab.json", "vocab.txt", "merges.txt", "shared_vocabulary.json", "*.model"),
)
_DIGITS = 16


class Fingerprint(NamedTuple):
    """Two hashes of a model. They depend on the files' names and contents, and not on where the files lie."""

    # The hash of the weights, or None if there are none.
    weights: str | None
    # The hash of the configs, the decoding settings and the tokenizer.
    settings: str


def fingerprint_of(folders: Sequence[str]) -> Fingerprint:
    """Return the fingerprint of the model in the first folder, with the adapters in the others applied in turn."""
    weights, settings = [], {}
    for folder in folders:
        names = storage.list_names(folder)
        weights += [(name, _content_hash(storage.join(folder, name))) for name in weight_files(names)]
        for name in _names_matching(names, _TOKENIZER_FILES):
            settings[name] = _content_hash(storage.join(folder, name))
        for name in _names_matching(names, _CONFIG_FILES):
            settings[name] = _config_hash(storage.join(folder, name))
    return Fingerprint(_digest(weights) if weights else None, _digest(settings))


def weight_files(names: Sequence[str]) -> list[str]:
    """Return the names of the files that hold weights. As in transformers, safetensors hide a `.bin` beside them."""
    model_names = [name for name in names if not name.startswith((".", "adapter"))]
    model_weights = _names_matching(model_names, ["*model*.safetensors"])
    if not model_weights:
        model_weights = _names_matching(model_names, ["pytorch_model*.bin", "model.bin"])
    adapter_weights = _names_matching(names, ["adapter_model.safetensors"])
    if not adapter_weights:
        adapter_weights = _names_matching(names, ["adapter_model.bin"])
    return model_weights + adapter_weights


def _names_matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def _config_hash(path: str) -> str:
    """Return a hash of the values in a JSON file."""
    values = storage.read_json(path)
    if isinstance(values, dict):
        values.pop("base_model_name_or_path", None)  # An adapter's base may move. Its files are hashed anyway.
    return _digest(values)


def _content_hash(path: str) -> str:
    """Return a hash of a whole file, which a process reads only once for as long as the file stays as it is."""
    size = storage.size(path)
    store, inner = storage.filesystem(path)
    version = with_retries(lambda: store.ukey(inner), path)
    return f"{size}-{_checksum_of_version(path, version)}"


@functools.cache
def _checksum_of_version(path: str, version: str) -> int:
    """Return the file's checksum. `version` serves only as a part of the cache's key."""
    return checksum(path)


def _digest(value: Any) -> str:
    """Return a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGITS]
