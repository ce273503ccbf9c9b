"""Hashes of a model's files, by which a job notices that the model has changed since the job began."""

import fnmatch
import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gapsum.io import storage
from gapsum.io.retries import retrying
from gapsum.io.tensor_file import checksum

# Users edit these by hand, so their values count and their layout does not.
_CONFIG_FILES = ("config.json", "generation_config.json", "decoding.json", "adapter_config.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("*vocab.json", "vocab.txt", "merges.txt", "shared_vocabulary.json", "*.model"),
)
_DIGITS, _SAMPLE_DIGITS = 16, 12
_SAMPLE_BYTES = 65536


class Fingerprint(NamedTuple):
    """It depends on the files' names and contents, and not on where they lie."""

    # None if there are no weights.
    weights: str | None
    # Of the configs, the decoding settings and the tokenizer.
    settings: str


def fingerprint_of(folders: Sequence[str]) -> Fingerprint:
    """The fingerprint of the model in the first folder, with the adapters in the others applied in turn."""
    weights, settings = [], {}
    for folder in folders:
        names = storage.list_names(folder)
        weights += [(name, _content_hash(storage.join(folder, name))) for name in weight_files(names)]
        for name in _matching(names, _TOKENIZER_FILES):
            settings[name] = _content_hash(storage.join(folder, name))
        for name in _matching(names, _CONFIG_FILES):
            settings[name] = _config_hash(storage.join(folder, name))
    return Fingerprint(_digest(weights) if weights else None, _digest(settings))


def weight_files(names: Sequence[str]) -> list[str]:
    """Those of a folder's files that hold the weights. As in transformers, safetensors hide a `.bin` beside them."""
    own = [name for name in names if not name.startswith((".", "adapter"))]
    of_model = _matching(own, ["*model*.safetensors"]) or _matching(own, ["pytorch_model*.bin", "model.bin"])
    of_adapter = _matching(names, ["adapter_model.safetensors"]) or _matching(names, ["adapter_model.bin"])
    return of_model + of_adapter


def is_sample(weights: str | None) -> bool:
    """Whether a stored hash of weights is a `weights_sample`, which is what release 309393c stored."""
    return weights is not None and len(weights) == _SAMPLE_DIGITS


def weights_sample(source: str) -> str | None:
    """A hash of four pieces of the weights in a folder or a run."""
    paths = (storage.join(source, name) for name in ("model.safetensors", "model/model.safetensors", "model.bin"))
    if (path := next(filter(storage.exists, paths), None)) is None:
        return None
    size = storage.size(path)
    starts = [size * part // 4 for part in range(4)]
    pieces = (storage.read_bytes(path, start, min(start + _SAMPLE_BYTES, size)) for start in starts)
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:_SAMPLE_DIGITS]


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def _config_hash(path: str) -> str:
    values = storage.read_json(path)
    if isinstance(values, dict):
        values.pop("base_model_name_or_path", None)  # An adapter's base may move. Its files are hashed anyway.
    return _digest(values)


def _content_hash(path: str) -> str:
    """Reads the whole file, but only once in a process for as long as the file stays as it is."""
    size = storage.size(path)
    store, inner = storage.filesystem(path)
    version = retrying(lambda: store.ukey(inner), path)
    return f"{size}-{_checksum_of_version(path, version)}"


@functools.cache
def _checksum_of_version(path: str, version: str) -> int:
    return checksum(path)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGITS]
