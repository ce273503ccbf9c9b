"""A whole table in one JSON object, as pandas and Hugging Face write it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gapsum.records.columns import ID_FIELDS, fields_of, fold, folded_keys

Rows = list[dict[str, Any]]

# A list of strings in these is one text.
_SENTENCE_LISTS = ("sentences", "article_text", "abstract_text")


def labelled_rows(value: Mapping[str, Any], known: Collection[str]) -> Rows | None:
    """The rows in pandas' orientations table, split, columns and index, none of which can be taken for a record."""
    data, columns = value.get("data"), value.get("columns")
    if isinstance(value.get("schema"), dict) and _is_list_of(data, dict):
        return [folded_keys(row) for row in value["data"]]
    if isinstance(columns, list) and _is_list_of(data, list) and all(len(it) == len(columns) for it in value["data"]):
        names = [fold(str(name)) for name in columns]
        index = value["index"] if isinstance(value.get("index"), list) else ()
        return _with_ids([fields_of(names, row) for row in value["data"]], index)
    if not value or not _is_list_of(list(value.values()), dict):
        return None
    if len(value) == 1 and (rows := listed_rows(*value.values())) is not None:  # As under the name of a split.
        return rows
    inner = dict.fromkeys(key for part in value.values() for key in part)
    if _as_names(inner, known) > _as_names(value, known):
        return _with_ids([folded_keys(row) for row in value.values()], value)
    by_name = folded_keys(dict(value))
    return _with_ids([{name: column.get(label) for name, column in by_name.items()} for label in inner], inner)


def listed_rows(value: Mapping[str, Any]) -> Rows | None:
    """The rows, if the object can be a list for each column. It may also be one record with lists of sentences."""
    columns = folded_keys(dict(value))
    if columns.keys() >= {"predictions", "references"}:  # A model's name or a score may stand beside them.
        columns = {name: column for name, column in columns.items() if isinstance(column, list)}
    if not _is_list_of(list(columns.values()), list) or len(set(map(len, columns.values()))) != 1:
        return None
    flat = [name for name, column in columns.items() if not any(isinstance(it, list | dict) for it in column)]
    if not flat or any(name in _SENTENCE_LISTS for name in flat):
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _as_names(keys: Collection[str], known: Collection[str]) -> tuple[bool, bool]:
    """How much the keys look like the names of columns, and not like the labels of rows."""
    return any(fold(key) in known for key in keys), not all(map(str.isdigit, keys))


def _with_ids(rows: Rows, index: Iterable[Any]) -> Rows:
    """The rows' labels are their ids, unless they only count from 0."""
    labels = list(map(str, index))
    if len(labels) == len(rows) and labels != list(map(str, range(len(rows)))):
        for row, label in zip(rows, labels, strict=True):
            if row.keys().isdisjoint(ID_FIELDS):
                row["id"] = label
    return rows
