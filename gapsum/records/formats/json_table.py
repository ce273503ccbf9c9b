"""A whole table in one JSON object, as pandas, Hugging Face and web services write it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gapsum.records.columns import ID_FIELDS, VAGUE_FIELDS, fields_of, fold, folded_keys

Rows = list[dict[str, Any]]

# A list of strings in these is one text.
_SENTENCE_LISTS = ("sentences", "article_text", "abstract_text")
_USUAL_WRAPPERS = ("data", "rows", "records", "items", "results", "examples", "value", "docs", "hits", "entries")
_REMARKS = ("comments", "replies", "answers", "reviews", "notes", "attachments", "history")
_DEEPEST_WRAPPER = 4


def wrapped_tables(value: Mapping[str, Any], known: Collection[str], depth: int = 1) -> Iterator[tuple[str, Rows]]:
    """Yield each list of rows that the object wraps, as in `{"data": [...]}`, with the keys that lead to it.

    An object with a text or a summary of its own is a record, and wraps nothing.
    """
    own = {fold(key) for key, item in value.items() if fold(key) in known and _is_text(item)} - {*ID_FIELDS}
    if own - {*VAGUE_FIELDS}:
        return
    for key, item in value.items():
        is_usual = fold(key) in _USUAL_WRAPPERS
        if own and fold(key) in _REMARKS:  # A description may be the text, beside a list of comments.
            continue
        if isinstance(item, dict) and depth < _DEEPEST_WRAPPER:
            yield from ((f"{key}.{keys}", rows) for keys, rows in wrapped_tables(item, known, depth + 1))
        elif item and _is_list_of(item, dict):
            rows = [_unwrapped_row(folded_keys(row), known) for row in item]
            if (is_usual and not own) or _has_text_column(rows[0], known):
                yield key, rows


def _unwrapped_row(row: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Services may wrap each row as well, as in `{"row_idx": 0, "row": {...}}`."""
    if not _has_text_column(row, known):
        inner = [folded_keys(item) for item in row.values() if isinstance(item, dict)]
        with_text = [fields for fields in inner if _has_text_column(fields, known)]
        if len(with_text) == 1:
            return row | with_text[0]
    return row


def _has_text_column(row: Mapping[str, Any], known: Collection[str]) -> bool:
    return any(name in known and name not in ID_FIELDS and not isinstance(cell, dict) for name, cell in row.items())


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or _is_list_of(value, str)


def labelled_rows(value: Mapping[str, Any], known: Collection[str]) -> Rows | None:
    """The rows in pandas' orientations split, columns and index, none of which can be taken for a record."""
    data, columns = value.get("data"), value.get("columns")
    if isinstance(value.get("schema"), dict) and data == []:  # With rows, the orientation table is a wrapper.
        return []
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
