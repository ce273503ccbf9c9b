"""Puts a run's model in the place of a sweep's winner, so that a kill at any moment leaves one of the two whole.

The run keeps its own files throughout. The caller must hold the data set's lock.

On a disk, the new folder is built beside the winner's and then changes places with it. An object store cannot rename.
There the record comes first, and sends gapsum's readers to the run's own model until the copy is complete.
"""

import contextlib
import ctypes
import os
import posixpath
from collections.abc import Mapping
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.models.model_card import CARD_FILE
from gapsum.io.models.model_source import ADAPTER_FOLDER, WINNER_FILE
from gapsum.training.run import RunFolder

# No library takes a folder without this file for a model.
_CONFIG_FILE = "config.json"
# These are Linux's values for renameat2.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_winner(folder: str, run: RunFolder, record: Mapping[str, Any], card: str) -> None:
    """Make `folder` a copy of the run's model, with this record and this card."""
    if storage.is_remote(folder):
        source = run.path.removeprefix(f"{posixpath.dirname(folder)}/")
        _write_record(folder, {**record, "copying_from": source, "card": card})
        finish_replacement(folder)
        return

    new, old = _hidden_beside(folder, "new"), _hidden_beside(folder, "old")
    for name, path in _files_of(run).items():
        _link_or_copy(path, storage.join(new, name))
    storage.write_bytes(storage.join(new, CARD_FILE), card.encode(errors="replace"))
    _write_record(new, record)
    if storage.exists(folder) and not _exchange(new, folder):
        os.rename(folder, old)
    finish_replacement(folder)


def finish_replacement(folder: str) -> None:
    """Complete the replacement that is under way or that a kill has interrupted, if any, and remove what is left."""
    if storage.is_remote(folder):
        _finish_on_store(folder)
        return
    new = _hidden_beside(folder, "new")
    if not storage.exists(folder) and storage.exists(storage.join(new, WINNER_FILE)):
        os.rename(new, folder)
    storage.remove(storage.join(new, WINNER_FILE))  # A folder that is half removed must not pass for a whole one.
    storage.remove(new)
    storage.remove(_hidden_beside(folder, "old"))


def _finish_on_store(folder: str) -> None:
    record = formats.WINNER.peek(storage.join(folder, WINNER_FILE))
    if "copying_from" not in record:
        return
    run = RunFolder(storage.join(posixpath.dirname(folder), record.pop("copying_from")))
    storage.remove(storage.join(folder, _CONFIG_FILE))
    for name in storage.list_names(folder):
        if name != WINNER_FILE:
            storage.remove(storage.join(folder, name))
    if not (run.is_finished and run.has_exported_model):  # The user has removed the run.
        storage.remove(folder)
        return

    storage.write_bytes(storage.join(folder, CARD_FILE), record.pop("card").encode(errors="replace"))
    files = _files_of(run)
    for name in sorted(files, key=lambda name: name == _CONFIG_FILE):
        storage.copy_file(files[name], storage.join(folder, name))
    _write_record(folder, record)


def _files_of(run: RunFolder) -> dict[str, str]:
    """Return the paths of the model's files but its card, and of any LoRA adapter's, by their names in a winner."""
    files: dict[str, str] = {}
    for prefix, folder in (("", run.model), (f"{ADAPTER_FOLDER}/", run.adapter)):
        files |= {prefix + name: storage.join(folder, name) for name in storage.list_names(folder)}
    return {name: path for name, path in files.items() if name != CARD_FILE and not storage.is_partial_file(name)}


def _write_record(folder: str, record: Mapping[str, Any]) -> None:
    storage.write_json(storage.join(folder, WINNER_FILE), formats.WINNER.header | dict(record))


def _hidden_beside(folder: str, suffix: str) -> str:
    parent, name = posixpath.split(folder)
    return storage.join(parent, f".{name}.{suffix}")


def _link_or_copy(source: str, target: str) -> None:
    """Give weights a second name, which takes no room. Other files are copied, since users edit them in place."""
    storage.make_folder(posixpath.dirname(target))
    if source.endswith(".safetensors"):
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            os.link(source, target)
            return
    storage.copy_file(source, target)


def _exchange(first: str, second: str) -> bool:
    """Swap two folders in one step, and return whether the system can. NFS, for one, cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0
