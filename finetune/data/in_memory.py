"""Converts the settings that take labelled rows in memory, by writing the rows to a temporary file or the cache."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from gapsum.io import storage
from gapsum.io.scratch import cache_folder, temporary_folder
from gapsum.labelled.rows import SPLITS
from gapsum.records.in_memory import FILE_START, is_row, json_lines

_ROWS_FILE = "rows.jsonl"


def rows_to_temporary_file(data: Any) -> Any:
    """Convert a setting that takes a file: write rows to one that is removed when the process ends. A path stays."""
    if data is None or isinstance(data, str | os.PathLike):
        return data
    path = os.path.join(temporary_folder(), _ROWS_FILE)
    _write(path, _json_lines(data))
    return path


@contextlib.contextmanager
def temporary_rows_file(data: Any) -> Iterator[str]:
    """Yield the path of a file with the rows, and remove it afterwards, so that files do not pile up in a server."""
    with tempfile.TemporaryDirectory(prefix="gapsum-") as folder:
        path = os.path.join(folder, _ROWS_FILE)
        _write(path, _json_lines(data))
        yield path


def rows_to_cached_dataset(data: Any) -> Any:
    """Convert a setting that takes a data set: write rows, or a dict of splits, to the cache. A path stays.

    The same rows get the same path, so that a run on them can be continued.
    """
    if isinstance(data, str | os.PathLike):
        return data
    has_splits = isinstance(data, Mapping) and "train" in data and data.keys() <= set(SPLITS)
    if has_splits:
        contents = {f"{split}.jsonl": _json_lines(rows) for split, rows in data.items()}
    else:
        contents = {_ROWS_FILE: _json_lines(data)}
    digest = hashlib.sha256(b"".join(name.encode() + contents[name] for name in sorted(contents))).hexdigest()[:20]
    folder = cache_folder("rows", digest, "rows")
    for name, lines in contents.items():
        path = os.path.join(folder, name)
        if not storage.exists(path):
            _write(path, lines)
    return folder if has_splits else os.path.join(folder, _ROWS_FILE)


def rows_to_cached_datasets(given: Any) -> list[Any]:
    """Convert a setting that takes one data set or a list of them, as `rows_to_cached_dataset` does for one."""
    is_list_of_datasets = isinstance(given, list | tuple) and not (given and is_row(given[0]))
    datasets = given if is_list_of_datasets else [given]
    return [rows_to_cached_dataset(dataset) for dataset in datasets]


def _write(path: str, lines: bytes) -> None:
    storage.write_bytes(path, FILE_START + lines)


def _json_lines(data: Any) -> bytes:
    return b"".join(json_lines(data))
