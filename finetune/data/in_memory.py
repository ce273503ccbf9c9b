"""Data that a Python program holds. It is written to a file, so that one reader serves it and ranks can find it."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from finetune.data.rows import SPLITS
from gapsum.io import storage
from gapsum.io.scratch import cache_folder, temporary_folder
from gapsum.runtime.errors import GapsumError

_KINDS = "a path, a list of dicts, a DataFrame or a Hugging Face Dataset"


def is_table(data: object) -> bool:
    """Iterating over these would give the names of their columns, or whole columns."""
    return isinstance(data, Mapping) or any(hasattr(data, name) for name in ("columns", "column_names"))


def passing_file(data: Any) -> Any:
    """For a setting that takes a file. The one that is made for rows ends with the process."""
    if data is None or isinstance(data, str | os.PathLike):
        return data
    storage.write_bytes(path := os.path.join(temporary_folder(), "rows.jsonl"), _lines(data))
    return path


@contextlib.contextmanager
def file_of(data: Any) -> Iterator[str]:
    """For a server, in which files that wait for the end of the process would pile up."""
    with tempfile.TemporaryDirectory(prefix="gapsum-") as folder:
        storage.write_bytes(path := os.path.join(folder, "rows.jsonl"), _lines(data))
        yield path


def lasting_dataset(data: Any) -> Any:
    """For a setting that takes a data set. The same rows get the same path in the cache, so a run continues."""
    if isinstance(data, str | os.PathLike):
        return data
    has_splits = isinstance(data, Mapping) and "train" in data and data.keys() <= set(SPLITS)
    files = {f"{name}.jsonl": _lines(rows) for name, rows in (data if has_splits else {"rows": data}).items()}
    digest = hashlib.sha256(b"".join(name.encode() + files[name] for name in sorted(files))).hexdigest()[:20]
    folder = cache_folder("rows", digest, "rows")
    for name, lines in files.items():
        if not storage.exists(path := os.path.join(folder, name)):
            storage.write_bytes(path, lines)
    return folder if has_splits else os.path.join(folder, "rows.jsonl")


def lasting_datasets(given: Any) -> list[Any]:
    """One data set, or a list of them."""
    are_several = isinstance(given, list | tuple) and not any(map(_is_row, given[:1]))
    return list(map(lasting_dataset, given if are_several else [given]))


def _is_row(item: object) -> bool:
    return isinstance(item, Mapping) and any(isinstance(value, str) for value in item.values())


def _rows(data: Any) -> Iterable[Any]:
    for method in ("to_dicts", "to_pylist"):  # Of polars and of Arrow.
        if hasattr(data, method):
            return getattr(data, method)()
    if hasattr(data, "iloc") and is_table(data):
        if not data.columns.is_unique:
            raise GapsumError(f"Two columns are named '{data.columns[data.columns.duplicated()][0]}'. Rename one.")
        return data.reset_index().to_dict("records") if data.index.name == "id" else data.to_dict("records")
    if isinstance(data, Mapping):
        if _is_row(data):
            return [data]
        if not all(isinstance(it, list | tuple) for it in data.values()) or len(set(map(len, data.values()))) > 1:
            raise GapsumError(f"A dict must be one row, or equally long columns. This has {', '.join(map(str, data))}.")
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    if not isinstance(data, Iterable):
        raise GapsumError(f"The data must be {_KINDS}, not {type(data).__name__}.")
    return data


def _lines(data: Any) -> bytes:
    lines = []
    for number, row in enumerate(_rows(data), 1):
        if not isinstance(row, Mapping):
            raise GapsumError(f"The data must be {_KINDS}, but item {number:,} is of type {type(row).__name__}.")
        lines.append(json.dumps({str(name): value for name, value in row.items()}, default=plain) + "\n")
    return "".join(lines).encode()


def plain(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)
