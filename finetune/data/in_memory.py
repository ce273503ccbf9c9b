"""Writes rows that a Python program holds to a file, so that the one reader serves them and all ranks can find them."""

import codecs
import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gapsum.io import storage
from gapsum.io.scratch import cache_folder, temporary_folder
from gapsum.labelled.rows import DOCUMENT_FIELDS, SPLITS
from gapsum.records import SUMMARY_FIELDS, NoTextError, as_text, fold_name
from gapsum.runtime.errors import GapsumError

_ACCEPTED_TYPES = "a path, a list of dicts, a DataFrame or a Hugging Face Dataset"
_ROWS_FILE = "rows.jsonl"


def is_table(data: object) -> bool:
    """Tell whether `data` is a dict or a data frame, over which iterating gives columns or their names, not rows."""
    return isinstance(data, Mapping) or any(hasattr(data, name) for name in ("columns", "column_names"))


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
    is_list_of_datasets = isinstance(given, list | tuple) and not (given and _is_row(given[0]))
    datasets = given if is_list_of_datasets else [given]
    return [rows_to_cached_dataset(dataset) for dataset in datasets]


def to_json_type(value: Any) -> Any:
    """Return something that JSON can hold for a value of another type, such as a NumPy array or a date."""
    if type(value).__name__ in ("NAType", "NaTType"):  # These are pandas' missing values.
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _write(path: str, lines: bytes) -> None:
    """Write JSON Lines after a byte-order mark, so that the file is read as UTF-8 whatever `--encoding` says."""
    storage.write_bytes(path, codecs.BOM_UTF8 + lines)


def _json_lines(data: Any) -> bytes:
    lines = []
    for number, row in enumerate(_rows_of(data), 1):
        if not isinstance(row, Mapping):
            kind = type(row).__name__
            raise GapsumError(f"The data must be {_ACCEPTED_TYPES}, but item {number:,} is of type {kind}.")
        fields = {str(name): value for name, value in row.items()}
        _require_utf8_texts(fields, number)
        lines.append(json.dumps(fields, default=to_json_type) + "\n")
    return "".join(lines).encode()


def _require_utf8_texts(fields: Mapping[str, Any], number: int) -> None:
    """Raise if a usual column of documents or summaries holds bytes that are not UTF-8. Others may hold anything."""
    for name, value in fields.items():
        if isinstance(value, bytes) and fold_name(name) in (*DOCUMENT_FIELDS, *SUMMARY_FIELDS):
            try:
                as_text(value, name)
            except NoTextError as error:
                raise GapsumError(f"Row {number:,}: {error}. Decode them to a string first.") from None


def _is_row(item: object) -> bool:
    return isinstance(item, Mapping) and any(isinstance(value, str) for value in item.values())


def _rows_of(data: Any) -> Iterable[Any]:
    """Return the rows of a table of any library, of a dict of columns, of a single row, or of any iterable."""
    if hasattr(data, "to_dicts"):  # polars
        return data.to_dicts()
    if hasattr(data, "to_pylist"):  # Arrow
        return data.to_pylist()
    if hasattr(data, "iloc") and is_table(data):  # pandas
        if not data.columns.is_unique:
            raise GapsumError(f"Two columns are named '{data.columns[data.columns.duplicated()][0]}'. Rename one.")
        frame = data.reset_index() if data.index.name == "id" else data
        return frame.to_dict("records")
    if _is_row(data):
        return [data]
    if isinstance(data, Mapping):
        columns = data.values()
        if not all(isinstance(column, list | tuple) for column in columns) or len(set(map(len, columns))) > 1:
            raise GapsumError(f"A dict must be one row, or equally long columns. This has {', '.join(map(str, data))}.")
        return [dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(data, Iterable):
        raise GapsumError(f"The data must be {_ACCEPTED_TYPES}, not {type(data).__name__}.")
    return data
