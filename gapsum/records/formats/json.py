"""JSON Lines, JSON arrays, pretty-printed objects, and a file that is one table."""

import codecs
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import orjson

from gapsum.records.columns import ID_FIELDS, USUAL_FIELDS, folded_keys, listed_columns
from gapsum.records.compression import format_suffix
from gapsum.records.formats.json_table import Rows, labelled_rows, listed_rows, wrapped_tables
from gapsum.records.source import HEAD_BYTES, NOT_UTF8, Source
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Record, Rejected, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, say_once, warn

_OPENS_RECORD = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|[^\n]*\n\{"[^"\n]*":[^\n]*\}\n\{"')
_OPENS_PRETTY_OBJECT = re.compile(rb'\{([^\n]*[,\[{])?\s*\n\s*["}]')
_OBJECT_LINE = re.compile(rb"^\{.*\}[ \t]*$", re.MULTILINE)
_STRUCTURE = re.compile(rb'["\[\]{},]')
_STRING_BODY = re.compile(rb'[^"\\\n]*(?:\\.[^"\\\n]*)*')
_NEXT_OBJECT = re.compile(rb"\}[ \t]*\n\s*(\xef\xbb\xbf)?\{")
_OPENS_TABLE = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:\s*[\[{]')
_MAX_TABLE_BYTES = 500_000_000


class _Written(float):
    """A number that prints as it stands in the file: the ids 2101.10 and 2101.1 are two."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def looks_like_json(head: bytes) -> bool:
    return _OPENS_RECORD.match(head) is not None


def opens_with_record(source: Source, wanted: Sequence[str]) -> bool:
    """Whether the first line alone shows it to be JSON Lines: a whole object with text in a wanted column."""
    first = _record(source.stored.first_line(MAX_RECORD_BYTES), source.path, 1, ())
    return isinstance(first, Record) and any(isinstance(first.fields.get(name), str) for name in wanted)


def read_json_as_it_comes(source: Source, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    source.text = source.stored  # Finding the encoding and the line ends would wait for more.
    return _read_lines(source, {*ID_FIELDS, *wanted})


def read_json(source: Source, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    head, exact = source.text.peek(HEAD_BYTES).strip(), {*ID_FIELDS, *wanted}
    if head.startswith(b"["):
        # It may be the spoilt first line of JSON Lines; in an array only the last object can lack a comma.
        if len(_OBJECT_LINE.findall(head.rpartition(b"\n")[0])) < 2:
            return _read_values(source, exact, in_array=True)
    elif source.reading > 1 and (rows := _table(source, wanted)) is not None:
        return (_row(fields, source.path, number) for number, fields in enumerate(rows, 1))
    elif _OPENS_PRETTY_OBJECT.match(head):
        return _read_values(source, exact, in_array=False)
    return _read_lines(source, exact)


def _table(source: Source, wanted: Sequence[str]) -> Rows | None:
    """The rows, if the file is one object that holds a table."""
    value, known = only_object(source), {*USUAL_FIELDS, *wanted}
    suffix, where = format_suffix(source.path), place(source.path)
    tables = dict(wrapped_tables(value, known))
    if len(tables) > 1:
        raise GapsumError(
            f"{where} holds several lists of records: {listed_columns(tables)}. "
            f"Save each as a file of its own, for example with jq -c '.{next(iter(tables))}[]'."
        )
    for keys, records in tables.items():
        say_once(f"{where}: the records are read from the list '{keys}'.")
        return records
    if (rows := labelled_rows(value, known)) is not None:
        return rows
    lists = [name for name, it in folded_keys(value).items() if name in known and isinstance(it, list) and len(it) > 1]
    # A line of JSON Lines is a record, and a record has one id.
    says_table = suffix == ".json" or (suffix not in (".jsonl", ".ndjson") and len(value) > 1)
    if (says_table or any(name in ID_FIELDS for name in lists)) and (rows := listed_rows(value)) is not None:
        if len(rows) > 1:
            say(f"{where} has a list for each column, and is read as {len(rows):,} records. For one, put it in [ ].")
        return rows
    if len(lists) > 1:
        warn(
            f"{where} is read as one record. If '{lists[0]}' and '{lists[1]}' are columns, keep only lists "
            "of one length in it, and name it .json."
        )
    return None


def only_object(source: Source) -> dict[str, Any]:
    """Empty if the file is anything else. It is looked into and not used up."""
    size = HEAD_BYTES
    while not _NEXT_OBJECT.search(data := source.text.peek(size)):
        if len(data) > MAX_RECORD_BYTES and not _OPENS_TABLE.match(data):
            break
        if len(data) > _MAX_TABLE_BYTES:
            raise GapsumError(
                f"{place(source.path)} is one JSON object of over 500 MB, which cannot be streamed. "
                "Save it as JSON Lines (in pandas: orient='records', lines=True) or Parquet."
            )
        if len(data) < size:
            try:
                value = _parse_exactly(data)
            except (ValueError, RecursionError):  # Reading it as records says what is wrong.
                break
            return value if isinstance(value, dict) else {}
        size = min(4 * size, _MAX_TABLE_BYTES + 1)
    return {}


def _row(fields: dict[str, Any], path: str, number: int) -> Record | Rejected:
    size = sum(len(value) for value in fields.values() if isinstance(value, str))
    return Record(fields, path, number) if size <= MAX_RECORD_BYTES else Rejected(path, number, TOO_LARGE)


def _read_lines(source: Source, exact: Collection[str]) -> Iterator[Record | Rejected]:
    for number, line in enumerate(source.raw_lines(), 1):
        if line is None:
            yield Rejected(source.path, number, TOO_LARGE)
        elif line.startswith(b"{") or line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a"):
            yield _record(line, source.path, number, exact)


def _read_values(source: Source, exact: Collection[str], *, in_array: bool) -> Iterator[Record | Rejected]:
    path, of_strings = source.path, re.match(rb'\s*\[\s*"', source.text.peek(HEAD_BYTES)) is not None
    for line, data in _values(source, in_array):
        yield Rejected(path, line, TOO_LARGE) if data is None else _record(data, path, line, exact, of_strings)


def _record(data: bytes, path: str, line: int, exact: Collection[str], of_strings: bool = False) -> Record | Rejected:
    """Numbers in the columns `exact` keep their digits."""
    try:
        value = _parse(data)
        if isinstance(value, dict):
            fields = folded_keys(value)
            # orjson makes a float of an integer beyond 64 bits.
            if float in map(type, fields.values()) and any(isinstance(fields.get(name), float) for name in exact):
                fields = folded_keys(_parse_exactly(data))
            return Record(fields, path, line)
    except UnicodeDecodeError:
        return Rejected(path, line, NOT_UTF8)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno} of the record" if b"\n" in data.rstrip() else f"column {error.pos + 1}"
        return Rejected(path, line, f"the record is not valid JSON ({error.msg.removesuffix(' at')} at {where})")
    except (RecursionError, ValueError):
        return Rejected(path, line, "the record is nested too deeply or holds an endless number")
    if isinstance(value, list) and not of_strings:
        return Rejected(path, line, "the record is a list, which names no columns (in pandas, use orient='records')")
    if of_strings and isinstance(value, str):
        return Record({"text": value}, path, line)
    return Rejected(path, line, 'the record is not a JSON object such as {"text": "..."}')


def _parse(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        # Python writes NaN and lone surrogates, which orjson refuses.
        return _parse_exactly(data)


def _parse_exactly(data: bytes) -> Any:
    return json.loads(data.decode("utf-8-sig").rstrip("\n\x1a"), parse_float=_Written)


class _Value:
    """Gathers the bytes of one value after another, up to the limit, and counts lines."""

    def __init__(self) -> None:
        self.line = self.first_line = 1
        self.size = 0
        self._parts: list[bytes] = []

    def add(self, data: bytes) -> None:
        self.line += data.count(b"\n")
        if not self.size:
            data = data.lstrip()
            self.first_line = self.line - data.count(b"\n")
        self.size += len(data)
        if self.size > MAX_RECORD_BYTES:
            self._parts.clear()
        elif data:
            self._parts.append(data)

    def finish(self) -> Iterator[tuple[int, bytes | None]]:
        size, parts, self.size, self._parts = self.size, self._parts, 0, []
        if size:
            yield self.first_line, b"".join(parts) if size <= MAX_RECORD_BYTES else None


def _values(source: Source, in_array: bool) -> Iterator[tuple[int, bytes | None]]:
    """The first line and the bytes of each item of an array, or of each top-level object; None if too large.

    Streaming parsers hold every string whole and know no lines, so this only finds where values end.
    """
    value, depth, in_string, closed, held = _Value(), 0, False, False, b""
    for chunk in source.text:
        chunk, held = held + chunk, b""
        start = position = 0
        while position < len(chunk) and not closed:
            if in_string:
                body = _STRING_BODY.match(chunk, position)
                position = body.end() if body else position
                stop = chunk[position : position + 2]
                if stop in (b"", b"\\"):  # An escape may be divided between two chunks.
                    chunk, held = chunk[:position], stop
                    break
                if not stop.startswith(b'"'):
                    line = value.line + chunk.count(b"\n", start, position)
                    raise GapsumError(
                        f"{place(source.path, line)}: a JSON string is still open at the end of the line. "
                        "Mend its quotes, and write line breaks in it as \\n."
                    )
                in_string, position = False, position + 1
            found = _STRUCTURE.search(chunk, position)
            if found is None:
                break
            mark, position = found[0], found.end()
            in_string = mark == b'"'
            depth += (mark in b"[{") - (mark in b"]}")
            if in_array and (depth == 0 or (depth == 1 and mark in b"[,")):
                value.add(chunk[start : position - 1])
                start, closed = position, depth == 0
                yield from value.finish()
            elif not in_array and depth <= 0 and not in_string:
                value.add(chunk[start : position - (mark == b",")])
                start, depth = position, 0
                yield from value.finish()
        value.add(chunk[start:])
        if closed and value.size:
            raise GapsumError(
                f"{place(source.path, value.first_line)}: there is more after the end of the JSON array. "
                "Keep one array in a file, or write one object to a line."
            )
    if depth or in_string:
        raise GapsumError(
            f"{place(source.path)} is cut off, or a bracket is missing: its JSON is still open at the end "
            f"(the last record begins at line {value.first_line}). Copy or export it again."
        )
    yield from value.finish()
