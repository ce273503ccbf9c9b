"""Finds the files of a model or tokenizer that is named by a run, a folder, a remote folder or a hub name."""

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.fingerprint import Fingerprint, fingerprint_of, is_sample, weight_files, weights_sample
from gapsum.io.hub import ask_hub
from gapsum.io.scratch import temporary_folder
from gapsum.runtime.errors import GapsumError, MissingInputError

ADAPTER, ADAPTER_CONFIG, ADAPTER_BASE = "adapter", "adapter_config.json", "adapter_base.json"
EXPORT_FILE = "gapsum_export.json"
_TOKENIZER_SUFFIXES = (".json", ".model", ".txt", ".jinja")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local_folder(source: str, *, weights: bool) -> str:
    """A local transformers folder for `source`, fetched if need be; with the weights only if asked for."""
    folder = _stored_folder(source, weights)
    if storage.is_remote(folder):
        folder = _fetched(folder, weights)
    return _over_base(folder, weights) if os.path.exists(os.path.join(folder, ADAPTER_CONFIG)) else folder


def model_fingerprint(source: str, like: str | None = None) -> Fingerprint:
    """The fingerprint of any model, with an adapter's base included. A model on the hub is downloaded for it.

    `like` is a stored hash of weights, to which the result is made comparable.
    """
    found = fingerprint_of(_folders_of(source))
    sample = weights_sample(source) if is_sample(like) else None
    return found._replace(weights=sample or found.weights)


def require_newest(source: str) -> None:
    """Refuse a run that has trained on since it saved its model. Work that begins from a model calls this."""
    run = _run_config(source)
    if not run or (run.get("finished_steps") is not None and _keeps_last_weights(run)):
        return
    saved = model_folder(source)
    if run.get("finished_steps") is None:
        raise MissingInputError(
            f"The run {source} has not finished since it was extended, so {saved} is older than its training. "
            "Run its command again to finish it, with --steps 0 to finish where it stopped. "
            "Or name that folder to use the older weights.",
            source,
        )
    raise GapsumError(
        f"The run {source} was extended with --keep-weights none, so {saved} is older than its training. "
        "Name that folder to use the older weights."
    )


def model_folder(source: str) -> str:
    """The folder in which a run has saved its model. Any other source is returned as it is."""
    names = storage.list_names(source) if storage.exists(source) else []
    has_adapter = ADAPTER in names and "metrics.jsonl" in names
    # With --keep-weights none, an extended run saves its adapter anew and leaves the merged model as it was.
    if has_adapter and ("model" not in names or _run_config(source).get("exported") is False):
        return storage.join(source, ADAPTER)
    if "model" in names:
        return storage.join(source, "model")
    if "metrics.jsonl" in names or "checkpoints" in names:
        raise MissingInputError(f"The run {source} has no model yet. Run its command again to finish it.", source)
    return source


def _run_config(source: str) -> dict[str, Any]:
    """The `config.json` of a run, and nothing for any other source."""
    path = storage.join(source, "config.json")
    config = storage.read_json(path) if storage.exists(path) else {}
    return config if isinstance(config, dict) and config.get("format") == formats.RUN.name else {}


def _keeps_last_weights(run: dict[str, Any]) -> bool:
    return bool(run.get("exported", True) or run["settings"].get("lora"))


def _stored_folder(source: str, weights: bool) -> str:
    """Where the files of `source` lie: on a disk, on a store or in the hub's cache."""
    if storage.exists(source):
        return storage.absolute(model_folder(source))
    if not _HUB_NAME.fullmatch(source):
        raise MissingInputError(f"{source} does not exist.", source)
    return _from_hub(source, weights)


def _folders_of(source: str) -> list[str]:
    """The folder of the base model, and then those of any adapters on it."""
    folder = _stored_folder(source, True)
    with _naming_the_adapter(folder):
        base = _base_of(folder)
        return [*_folders_of(base), folder] if base else [folder]


def _base_of(folder: str) -> str | None:
    """The model that the folder's adapter builds on. None if it has no adapter, or holds that model too."""
    names = storage.list_names(folder)
    has_model = "config.json" in names and any(not name.startswith(ADAPTER) for name in weight_files(names))
    if ADAPTER_CONFIG not in names or has_model:
        return None
    return str(storage.read_json(storage.join(folder, ADAPTER_CONFIG)).get("base_model_name_or_path"))


@contextlib.contextmanager
def _naming_the_adapter(adapter: str) -> Iterator[None]:
    """Tells the user where a missing base model is named."""
    try:
        yield
    except MissingInputError as error:
        config = storage.join(adapter, ADAPTER_CONFIG)
        raise GapsumError(f"{error} It is the model that {config} builds on; name its new place there.") from error


def _require_same_base(adapter: str, base: str) -> None:
    noted = os.path.join(adapter, ADAPTER_BASE)
    trained_on = formats.ADAPTER_BASE.read(noted)["weights"] if os.path.exists(noted) else None
    if trained_on and trained_on != model_fingerprint(base, like=trained_on).weights:
        raise GapsumError(f"{base} has changed since {adapter} was trained on it. Use the run's merged model/.")


def _over_base(adapter: str, weights: bool) -> str:
    """Links to the files of an adapter's base model, or to its own where it has such, and to the adapter."""
    base = adapter
    if base_name := _base_of(adapter):
        with _naming_the_adapter(adapter):
            base = local_folder(base_name, weights=weights)
        if weights or storage.exists(base_name):  # A check of settings must not download weights from the hub.
            _require_same_base(adapter, base_name)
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
        download("pytorch_model*.bin", "adapter_model.bin", "model.bin")
    return folder
