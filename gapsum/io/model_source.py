"""Finds the files of a model or tokenizer that is named by a run, a folder, a remote folder or a hub name."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import sys
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.hub import ask_hub
from gapsum.io.scratch import temporary_folder
from gapsum.runtime.errors import GapsumError, MissingInputError

ADAPTER, ADAPTER_CONFIG, ADAPTER_BASE = "adapter", "adapter_config.json", "adapter_base.json"
EXPORT_FILE = "gapsum_export.json"
_TOKENIZER_SUFFIXES = (".json", ".model", ".txt", ".jinja")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local_folder(source: str, *, weights: bool) -> str:
    """A local transformers folder for `source`, fetched if need be; with the weights only if asked for."""
    folder = _own_folder(source, weights)
    return _over_base(folder, weights) if os.path.exists(os.path.join(folder, ADAPTER_CONFIG)) else folder


def _own_folder(source: str, weights: bool) -> str:
    if storage.exists(source):
        names = storage.list_names(source)
        if "model" in names:
            source = storage.join(source, "model")
        elif ADAPTER in names and "metrics.jsonl" in names:
            source = storage.join(source, ADAPTER)
        elif "metrics.jsonl" in names or "checkpoints" in names:
            raise MissingInputError(f"The run {source} has no model yet. Run its command again to finish it.", source)
        return _fetched(source, weights) if storage.is_remote(source) else storage.absolute(source)
    if not _HUB_NAME.fullmatch(source):
        raise MissingInputError(f"{source} does not exist.", source)
    return _from_hub(source, weights)


def _over_base(adapter: str, weights: bool) -> str:
    """Links to the files of an adapter's base model, or to its own where it has such, and to the adapter."""
    config = os.path.join(adapter, ADAPTER_CONFIG)
    name, noted = str(storage.read_json(config).get("base_model_name_or_path")), os.path.join(adapter, ADAPTER_BASE)
    try:
        is_beside = os.path.exists(os.path.join(adapter, "config.json")) and weights_sample(adapter)
        base = adapter if is_beside else local_folder(name, weights=weights)
    except MissingInputError as error:
        raise GapsumError(f"{error} It is the model that {config} builds on; name its new place there.") from error
    if os.path.exists(noted) and formats.ADAPTER_BASE.read(noted)["weights"] not in (None, weights_sample(name)):
        raise GapsumError(f"{name} has changed since {adapter} was trained on it. Use the run's merged model/.")
    files = {name: os.path.join(it, name) for it in (base, adapter) for name in os.listdir(it)}
    folder = temporary_folder()
    for name, path in files.items():
        if not name.startswith(ADAPTER):
            os.symlink(path, os.path.join(folder, name))
    for number, path in enumerate([*adapters_in(base), adapter]):
        os.symlink(path, os.path.join(folder, f"{ADAPTER}-{number}"))
    return folder


def adapters_in(folder: str) -> list[str]:
    """Those that are to be merged, in turn, into the weights of a folder from `local_folder`."""
    paths = (os.path.join(folder, f"{ADAPTER}-{number}") for number in itertools.count())
    return list(itertools.takewhile(os.path.islink, paths))


def is_export(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, EXPORT_FILE))


def lasting_name(source: str) -> str:
    """A name for `source` that means the same from any working folder."""
    return source if _HUB_NAME.fullmatch(source) and not storage.exists(source) else storage.absolute(source)


def weights_sample(source: str) -> str | None:
    """A hash of parts of the weights in a folder or a run. None for a hub name."""
    paths = (storage.join(source, name) for name in ("model.safetensors", "model/model.safetensors", "model.bin"))
    if (path := next(filter(storage.exists, paths), None)) is None:
        return None
    size = storage.size(path)
    samples = (storage.read_bytes(path, size * part // 4, min(size * part // 4 + 65536, size)) for part in range(4))
    return hashlib.sha256(b"".join(samples)).hexdigest()[:12]


def read_config(folder: str, source: str) -> dict[str, Any]:
    path = os.path.join(folder, "config.json")
    if not os.path.exists(path):
        raise MissingInputError(f"{source} is not a model: it has no config.json.", source)
    return storage.read_json(path)


def _fetched(source: str, weights: bool) -> str:
    folder = temporary_folder()
    for name in storage.list_names(source):
        if name.endswith(_TOKENIZER_SUFFIXES) or (weights and name.endswith((".safetensors", ".bin"))):
            storage.copy_file(storage.join(source, name), os.path.join(folder, name))
    return folder


@functools.cache
def _from_hub(name: str, weights: bool) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    def download(*patterns: str) -> str:
        with contextlib.nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
            return ask_hub(
                lambda: str(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"])),
                name,
                f"{name} is not a folder here, and could not be downloaded from the Hugging Face hub",
                "Check the name, or download the model and give its folder.",
            )

    folder = download(*(f"*{suffix}" for suffix in _TOKENIZER_SUFFIXES), *(["*model*.safetensors"] if weights else []))
    if weights and not any(file.endswith(".safetensors") for file in os.listdir(folder)):
        download("pytorch_model*.bin", "model.bin")
    return folder
