"""Finds and fetches the files of a model that is named by a run, a folder, a remote folder or a hub name.

To learn what a model is, commands call `gapsum.model.resolve.resolve_model`, which builds on this module. Code that
only loads, saves or downloads weights uses this module directly.
"""

import contextlib
import functools
import itertools
import os
import posixpath
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.migrations import matches_old_hash
from gapsum.io.models.fingerprint import Fingerprint, fingerprint_of, weight_files
from gapsum.io.models.model_card import CARD_FILE
from gapsum.io.remote.hub import ask_hub
from gapsum.io.scratch import temporary_folder
from gapsum.runtime.errors import GapsumError, JobFailedError, MissingInputError

# The name of a run's folder for LoRA adapters, with which the names of an adapter's files also begin.
ADAPTER_FOLDER = "adapter"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_BASE_FILE = "adapter_base.json"
ADAPTATION_FILE = "adaptation.json"
EXPORT_FILE = "gapsum_export.json"
TRAINED_WITH_FILE = "trained_with.json"
# A sweep keeps a data set's best model in a folder of this name, with this record.
WINNER_FOLDER = "best"
WINNER_FILE = "winner.json"

# The files that are fetched even where the weights are not: the configs and the tokenizer.
_SMALL_FILE_SUFFIXES = (".json", ".model", ".txt", ".jinja")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


# From a name to files


def is_hub_name(source: str) -> bool:
    """Return whether `source` is taken for a name on the Hugging Face hub. A folder of that name comes first."""
    return bool(_HUB_NAME.fullmatch(source)) and not storage.exists(source)


def canonical_path(source: str) -> str:
    """Return a name for `source` that means the same from any working folder."""
    return source if is_hub_name(source) else storage.absolute(source)


def local_folder(source: str, *, weights: bool) -> str:
    """Return a local transformers folder for `source`. Remote files are fetched, the weights only if asked for."""
    with _reading_one_model(source):
        folder = _stored_folder(source, weights)
        if storage.is_remote(folder):
            folder = _download_from_store(folder, weights)
    if os.path.exists(os.path.join(folder, ADAPTER_CONFIG_FILE)):
        folder = _link_adapter_and_base(folder, weights)
    return folder


def model_fingerprint(source: str) -> Fingerprint:
    """Return the fingerprint of any model, with an adapter's base included. A model on the hub is downloaded for it."""
    return fingerprint_of(_base_and_adapter_folders(source))


def read_config(folder: str, source: str) -> dict[str, Any]:
    """Return the config.json in the local `folder` of the model `source`."""
    path = os.path.join(folder, "config.json")
    if not os.path.exists(path):
        raise MissingInputError(f"{source} is not a model: it has no config.json.", source)
    config = storage.read_json(path)
    if isinstance(config, dict) and config.get("format") == formats.RUN.name:  # The run has logged no step yet.
        raise MissingInputError(f"The run {source} has no model yet. Wait for its first save.", source)
    return config


def is_export(folder: str) -> bool:
    """Return whether `gapsum export` wrote this local folder."""
    return os.path.exists(os.path.join(folder, EXPORT_FILE))


def _stored_folder(source: str, weights: bool) -> str:
    """Return where the files of `source` lie: on a disk, on a store or in the hub's cache."""
    if storage.exists(source):
        return storage.absolute(saved_model_folder(source))
    if not _HUB_NAME.fullmatch(source):
        raise MissingInputError(f"{source} does not exist.", source)
    return _download_from_hub(source, weights)


# Runs


def saved_model_folder(source: str) -> str:
    """Return the folder in which a run has saved its model. Any other source is returned as it is."""
    names = storage.list_names(source) if storage.exists(source) else []
    if WINNER_FILE in names and (cell := _winner_record(source).get("copying_from")):
        return storage.join(posixpath.dirname(storage.absolute(source)), cell, "model")
    if "sweep.json" in names and formats.SWEEP.peek(storage.join(source, "sweep.json")):
        raise GapsumError(
            f"{source} is a sweep. Name its best model, {storage.join(source, 'DATASET', WINNER_FOLDER)}."
        )
    has_adapter = ADAPTER_FOLDER in names and "metrics.jsonl" in names
    # With --keep-weights none, an extended run saves its adapter anew and leaves the merged model as it was.
    if has_adapter and ("model" not in names or _run_config(source).get("exported") is False):
        return storage.join(source, ADAPTER_FOLDER)
    if "model" in names:
        return storage.join(source, "model")
    if "metrics.jsonl" in names or "checkpoints" in names:
        run = _run_config(source)
        if run.get("finished_steps") is not None and run.get("exported") is False:
            raise GapsumError(_explain_missing_weights(source, run["settings"].get("keep_weights", "none")))
        raise MissingInputError(f"The run {source} has no model yet. Run its command again to finish it.", source)
    return source


def _explain_missing_weights(source: str, keep_weights: str) -> str:
    """Return the message for a finished run that has kept no model, with the ways to get one."""
    path = storage.absolute(source)
    config = shlex.quote(storage.join(source, "config.json"))
    remedy = f"To train it again, run `gapsum finetune --config {config} --keep-weights model --out NEW`."
    if fold := re.fullmatch(r"(.+)/folds/\d+", path):
        return f"{source} is a fold, and folds keep no model. Name the run that trained on all rows, {fold[1]}."
    dataset_folder = posixpath.dirname(posixpath.dirname(path))
    best = storage.join(dataset_folder, WINNER_FOLDER)
    winner = _winner_record(best).get("cell") if posixpath.basename(path).startswith("examples-") else None
    if winner and path.endswith(f"/{winner}"):
        return f"The run {source} has won its sweep, which keeps its model in {best}. Name that folder."
    if winner:
        return f"The run {source} kept no weights. The best model of its sweep is in {best}. {remedy}"
    return f"The run {source} is finished, and kept no weights (--keep-weights {keep_weights}). {remedy}"


def require_newest(source: str) -> None:
    """Raise if `source` is a finished run that did not save the model of its last training."""
    run = _run_config(source)
    if run.get("finished_steps") is None:  # Work that begins from an unfinished run takes its newest checkpoint.
        return
    saved_last_weights = run.get("exported", True) or run["settings"].get("lora")  # An adapter is always saved.
    if not saved_last_weights:
        raise GapsumError(
            f"The run {source} was extended with --keep-weights none, so {saved_model_folder(source)} is older than "
            "its training. Name that folder to use the older weights."
        )


def _run_config(source: str) -> dict[str, Any]:
    """Return the config.json of a run, and an empty dict for any other source."""
    return formats.RUN.peek(storage.join(source, "config.json"))


# A sweep's winner


def copy_of_contested_winner(source: str) -> str | None:
    """Return a temporary copy of a winner that its unfinished sweep may yet replace, and None for any other model."""
    if not _winner_record(source):
        return None
    sweep = posixpath.dirname(posixpath.dirname(storage.absolute(source)))
    if formats.SWEEP.peek(storage.join(sweep, "sweep.json")).get("complete", True):
        return None
    with _reading_one_model(source):
        stored = saved_model_folder(source)
        folder = _download_from_store(stored, weights=True)
        if storage.exists(card := storage.join(stored, CARD_FILE)):
            storage.copy_file(card, os.path.join(folder, CARD_FILE))
    return folder


@contextlib.contextmanager
def _reading_one_model(source: str) -> Iterator[None]:
    """Raise if `source` is a sweep's winner and is replaced during the block, which may then have read parts of two."""
    winner = _winner_record(source)
    try:
        yield
    finally:
        if winner and _winner_record(source) != winner:
            raise JobFailedError(f"The sweep replaced {source} while it was being read. Give the command again.")


def _winner_record(source: str) -> dict[str, Any]:
    """Return the record of a sweep's winner, and an empty dict for any other source."""
    is_named_so = posixpath.basename(source.rstrip("/")).removesuffix("+") == WINNER_FOLDER
    return formats.WINNER.peek(storage.join(source, WINNER_FILE)) if is_named_so else {}


# Adapters


def linked_adapters(folder: str) -> list[str]:
    """Return the adapters that are to be merged, in turn, into the weights of a folder from `local_folder`."""
    paths = (os.path.join(folder, f"{ADAPTER_FOLDER}-{number}") for number in itertools.count())
    return list(itertools.takewhile(os.path.islink, paths))


def _link_adapter_and_base(adapter: str, weights: bool) -> str:
    """Return a temporary folder with links to the base model's files, and to the adapters for `linked_adapters`.

    Where the adapter's folder has a file of the same name as its base, such as the tokenizer, the adapter's wins.
    """
    base_folder = adapter
    if base_name := _base_of(adapter):
        with _explaining_missing_base(adapter):
            base_folder = local_folder(base_name, weights=weights)
        if weights or storage.exists(base_name):  # A check of settings must not download weights from the hub.
            _require_same_base(adapter, base_name)
    files: dict[str, str] = {}
    for folder in (base_folder, adapter):
        files |= {name: os.path.join(folder, name) for name in os.listdir(folder)}
    linked_folder = temporary_folder()
    for name, path in files.items():
        if not name.startswith(ADAPTER_FOLDER):
            os.symlink(path, os.path.join(linked_folder, name))
    for number, path in enumerate([*linked_adapters(base_folder), adapter]):
        os.symlink(path, os.path.join(linked_folder, f"{ADAPTER_FOLDER}-{number}"))
    return linked_folder


def _base_and_adapter_folders(source: str) -> list[str]:
    """Return the folder of the base model, and then those of any adapters on it."""
    folder = _stored_folder(source, weights=True)
    with _explaining_missing_base(folder):
        base_name = _base_of(folder)
        return [*_base_and_adapter_folders(base_name), folder] if base_name else [folder]


def _base_of(folder: str) -> str | None:
    """Return the model that the folder's adapter builds on, or None if it has no adapter or holds that model too."""
    names = storage.list_names(folder)
    has_model = "config.json" in names and any(not name.startswith(ADAPTER_FOLDER) for name in weight_files(names))
    if ADAPTER_CONFIG_FILE not in names or has_model:
        return None
    return str(storage.read_json(storage.join(folder, ADAPTER_CONFIG_FILE)).get("base_model_name_or_path"))


@contextlib.contextmanager
def _explaining_missing_base(adapter: str) -> Iterator[None]:
    """Add to the error about a missing base model in which file that model is named."""
    try:
        yield
    except MissingInputError as error:
        config = storage.join(adapter, ADAPTER_CONFIG_FILE)
        raise GapsumError(f"{error} It is the model that {config} builds on; name its new place there.") from error


def _require_same_base(adapter: str, base_name: str) -> None:
    """Raise if the base model's weights are not those that gapsum trained the adapter on."""
    record = os.path.join(adapter, ADAPTER_BASE_FILE)
    trained_on = formats.ADAPTER_BASE.read(record)["weights"] if os.path.exists(record) else None
    if not trained_on or matches_old_hash(base_name, trained_on):
        return
    if trained_on != model_fingerprint(base_name).weights:
        raise GapsumError(f"{base_name} has changed since {adapter} was trained on it. Use the run's merged model/.")


# Downloads


def fetch_model(source: str | None, *, weights: bool) -> None:
    """Download a hub model into the hub's cache, ahead of a job whose nodes may have no internet.

    Any other source is left alone, since an earlier stage may have yet to make it.
    """
    if source and is_hub_name(source):
        local_folder(source, weights=weights)


def _download_from_store(remote_folder: str, weights: bool) -> str:
    """Copy a model's files from an object store into a temporary folder, and return that folder."""
    suffixes = _SMALL_FILE_SUFFIXES + _WEIGHT_SUFFIXES if weights else _SMALL_FILE_SUFFIXES
    folder = temporary_folder()
    for name in storage.list_names(remote_folder):
        if name.endswith(suffixes):
            storage.copy_file(storage.join(remote_folder, name), os.path.join(folder, name))
    return folder


@functools.cache
def _download_from_hub(name: str, weights: bool) -> str:
    """Download a model into the hub's cache, and return its folder there. Safetensors are preferred to `.bin`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    def download(patterns: list[str]) -> str:
        shows_progress = weights and sys.stderr.isatty()
        with contextlib.nullcontext() if shows_progress else disable_progress_bars():
            return ask_hub(
                lambda: str(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])),
                name,
                f"{name} is not a folder here, and could not be downloaded from the Hugging Face hub",
                "Check the name, or download the model and give its folder.",
            )

    small_files = [f"*{suffix}" for suffix in _SMALL_FILE_SUFFIXES]
    if not weights:
        return download(small_files)
    folder = download([*small_files, "*model*.safetensors"])
    if not any(file.endswith(".safetensors") for file in os.listdir(folder)):
        download(["pytorch_model*.bin", "adapter_model.bin", "model.bin"])
    return folder
