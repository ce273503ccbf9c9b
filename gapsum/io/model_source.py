"""Finds the files of a model or tokenizer that is named by a run, a folder, a remote folder or a hub name."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import sys
import tempfile
from typing import Any

from gapsum.io import storage
from gapsum.io.hub import ask_hub
from gapsum.runtime.errors import MissingInputError

_TOKENIZER_SUFFIXES = (".json", ".model", ".txt")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local_folder(source: str, *, weights: bool) -> str:
    """A local transformers folder for `source`, fetched if need be; with the weights only if asked for."""
    if storage.exists(source):
        names = storage.list_names(source)
        if "model" in names:
            source = storage.join(source, "model")
        elif "metrics.jsonl" in names or "checkpoints" in names:
            raise MissingInputError(f"The run {source} has no model yet. Run its command again to finish it.", source)
        return _fetched(source, weights) if storage.is_remote(source) else storage.absolute(source)
    if not _HUB_NAME.fullmatch(source):
        raise MissingInputError(f"{source} does not exist.", source)
    return _from_hub(source, weights)


def lasting_name(source: str) -> str:
    """A name for `source` that means the same from any working folder."""
    return source if _HUB_NAME.fullmatch(source) and not storage.exists(source) else storage.absolute(source)


def read_config(folder: str, source: str) -> dict[str, Any]:
    path = os.path.join(folder, "config.json")
    if not os.path.exists(path):
        raise MissingInputError(f"{source} is not a model: it has no config.json.", source)
    return storage.read_json(path)


def _fetched(source: str, weights: bool) -> str:
    folder = tempfile.mkdtemp(prefix="gapsum-model-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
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

    folder = download(*(f"*{suffix}" for suffix in _TOKENIZER_SUFFIXES), *(["model*.safetensors"] if weights else []))
    if weights and not any(file.endswith(".safetensors") for file in os.listdir(folder)):
        download("pytorch_model*.bin")
    return folder
