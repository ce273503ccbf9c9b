"""Finds the rows of a table that is stored as one JSON object, as pandas, Hugging Face and web services write it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gapsum.records.columns import (
    ID_FIELDS,
    USUAL_FIELDS,
    VAGUE_FIELDS,
    fold_keys,
    fold_name,
    format_columns,
    row_fields,
)
from gapsum.records.compression import format_suffix
from gapsum.records.types import format_location
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, say_once, warn

Rows = list[dict[str, Any]]

_MAX_WRAPPER_DEPTH = 4
_WRAPPER_KEYS = ("data", "rows", "records", "items", "results", "examples", "value", "docs", "hits", "entries")
_COMMENT_KEYS = ("comments", "replies", "answers", "reviews", "notes", "attachments", "history")
# A list of strings under one of these keys is one text, and not a column.
_SENTENCE_LIST_KEYS = ("sentences", "article_text", "abstract_text")


def table_rows(value: dict[str, Any], path: str, wanted: Sequence[str]) -> Rows | None:
    """Return the rows if `value`, the one object in the file `path`, holds a table. Otherwise return None."""
    known = {*USUAL_FIELDS, *wanted}
    where = format_location(path)

    wrapped = dict(_wrapped_tables(value, known))
    if len(wrapped) > 1:
        raise GapsumError(
            f"{where} holds several lists of records: {format_columns(wrapped)}. "
            f"Save each as a file of its own, for example with jq -c '.{next(iter(wrapped))}[]'."
        )
    if wrapped:
        key_path, records = wrapped.popitem()
        say_once(f"{where}: the records are read from the list '{key_path}'.")
        return records
    if (rows := _pandas_rows(value, known)) is not None:
        return rows

    # Lists may be the columns of a table, or the sentences and references of one record. A line of JSON Lines is a
    # record, but a record has only one id.
    lists = [
        name for name, cell in fold_keys(value).items() if name in known and isinstance(cell, list) and len(cell) > 1
    ]
    suffix = format_suffix(path)
    name_allows_table = suffix == ".json" or (suffix not in (".jsonl", ".ndjson") and len(value) > 1)
    has_several_ids = any(name in ID_FIELDS for name in lists)
    if (name_allows_table or has_several_ids) and (rows := _rows_of_columns(value)) is not None:
        if len(rows) > 1:
            say(f"{where} has a list for each column, and is read as {len(rows):,} records. For one, put it in [ ].")
        return rows
    if len(lists) > 1:
        warn(
            f"{where} is read as one record. If '{lists[0]}' and '{lists[1]}' are columns, keep only lists "
            "of one length in it, and name it .json."
        )
    return None


def _wrapped_tables(value: Mapping[str, Any], known: Collection[str], depth: int = 1) -> Iterator[tuple[str, Rows]]:
    """Yield each list of rows that the object wraps, as in `{"data": [...]}`, with the keys that lead to it.

    An object with a text or a summary of its own is a record, and wraps nothing.
    """
    text_keys = {fold_name(key) for key, item in value.items() if fold_name(key) in known and _is_text(item)} - {
        *ID_FIELDS
    }
    if text_keys - {*VAGUE_FIELDS}:
        return
    has_description = bool(text_keys)
    for key, item in value.items():
        if has_description and fold_name(key) in _COMMENT_KEYS:  # The description may be the text, beside its comments.
            continue
        if isinstance(item, dict) and depth < _MAX_WRAPPER_DEPTH:
            for key_path, rows in _wrapped_tables(item, known, depth + 1):
                yield f"{key}.{key_path}", rows
        elif item and _is_list_of(item, dict):
            rows = [_unwrap_row(fold_keys(row), known) for row in item]
            if (fold_name(key) in _WRAPPER_KEYS and not has_description) or _has_text_column(rows[0], known):
                yield key, rows


def _unwrap_row(row: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Lift the columns out of a row that a service has wrapped as well, as in `{"row_idx": 0, "row": {...}}`."""
    if _has_text_column(row, known):
        return row
    nested = [fold_keys(item) for item in row.values() if isinstance(item, dict)]
    with_text = [fields for fields in nested if _has_text_column(fields, known)]
    return row | with_text[0] if len(with_text) == 1 else row


def _pandas_rows(value: Mapping[str, Any], known: Collection[str]) -> Rows | None:
    """Return the rows in pandas' orientations `split`, `index` and `columns`, which cannot be taken for a record."""
    data: Any = value.get("data")
    columns = value.get("columns")
    if isinstance(value.get("schema"), dict) and data == []:  # With rows, the orientation `table` is a wrapper.
        return []
    is_split = isinstance(columns, list) and _is_list_of(data, list) and all(len(row) == len(columns) for row in data)
    if is_split:
        names = [fold_name(str(name)) for name in value["columns"]]
        labels = value["index"] if isinstance(value.get("index"), list) else ()
        return _add_ids([row_fields(names, row) for row in data], labels)

    if not value or not all(isinstance(item, dict) for item in value.values()):
        return None
    if len(value) == 1 and (rows := _rows_of_columns(*value.values())) is not None:  # As under the name of a split.
        return rows
    inner_keys = dict.fromkeys(key for item in value.values() for key in item)
    if _likeness_to_column_names(inner_keys, known) > _likeness_to_column_names(value, known):
        return _add_ids([fold_keys(row) for row in value.values()], labels=value)
    by_name = fold_keys(dict(value))
    rows = [{name: column.get(label) for name, column in by_name.items()} for label in inner_keys]
    return _add_ids(rows, labels=inner_keys)


def _rows_of_columns(value: Mapping[str, Any]) -> Rows | None:
    """Return the rows if the object can be read as a list for each column, and otherwise None."""
    columns = fold_keys(dict(value))
    if columns.keys() >= {"predictions", "references"}:  # A model's name or a score may stand beside these.
        columns = {name: column for name, column in columns.items() if isinstance(column, list)}
    if not all(isinstance(column, list) for column in columns.values()) or len(set(map(len, columns.values()))) != 1:
        return None
    flat_columns = [name for name, cells in columns.items() if not any(isinstance(cell, list | dict) for cell in cells)]
    if not flat_columns or any(name in _SENTENCE_LIST_KEYS for name in flat_columns):
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _add_ids(rows: Rows, labels: Iterable[Any]) -> Rows:
    """Give the rows their labels as ids, unless the labels only count from 0, and return the rows."""
    ids = list(map(str, labels))
    if len(ids) == len(rows) and ids != list(map(str, range(len(rows)))):
        for row, id in zip(rows, ids, strict=True):
            if row.keys().isdisjoint(ID_FIELDS):
                row["id"] = id
    return rows


def _likeness_to_column_names(keys: Collection[str], known: Collection[str]) -> tuple[bool, bool]:
    """Return a sort key that is higher the more `keys` look like the names of columns, and not the labels of rows."""
    has_known_name = any(fold_name(key) in known for key in keys)
    has_words = not all(map(str.isdigit, keys))
    return has_known_name, has_words


def _has_text_column(row: Mapping[str, Any], known: Collection[str]) -> bool:
    return any(name in known and name not in ID_FIELDS and not isinstance(cell, dict) for name, cell in row.items())


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or _is_list_of(value, str)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
