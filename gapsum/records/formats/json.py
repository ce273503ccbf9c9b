"""Reads JSON Lines, JSON arrays, pretty-printed objects, and a file that is one object with a whole table in it."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from gapsum.records.columns import (
    ID_FIELDS,
    fold_keys,
)
from gapsum.records.formats.json_tables import table_rows
from gapsum.records.input_file import HEAD_BYTES, InputFile
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Record, Rejected, format_location
from gapsum.runtime.errors import GapsumError

# The second alternative is JSON Lines whose first line is damaged.
_OPENS_RECORD = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|[^\n]*\n\{"[^"\n]*":[^\n]*\}\n\{"')
_OPENS_PRETTY_OBJECT = re.compile(rb'\{([^\n]*[,\[{])?\s*\n\s*["}]')
_OPENS_ARRAY_OF_STRINGS = re.compile(rb'\s*\[\s*"')
_OPENS_TABLE = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:\s*[\[{]')
_OBJECT_LINE = re.compile(rb"^\{.*\}[ \t]*$", re.MULTILINE)
_NEXT_OBJECT = re.compile(rb"\}[ \t]*\n\s*(\xef\xbb\xbf)?\{")
_STRUCTURAL_CHARACTER = re.compile(rb'["\[\]{},]')
_STRING_BODY = re.compile(rb'[^"\\\n]*(?:\\.[^"\\\n]*)*')

_MAX_TABLE_BYTES = 500_000_000


def looks_like_json(head: bytes) -> bool:
    """Tell whether a file begins with a JSON object, or with an array of objects."""
    return _OPENS_RECORD.match(head) is not None


def read_json(file: InputFile, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    """Return the records of a JSON file in any of its forms."""
    head = file.head.strip()
    parser = _RecordParser(file, wanted)
    if head.startswith(b"["):
        # This may be the damaged first line of JSON Lines. In an array, only the last object can lack a comma.
        lines_without_comma = _OBJECT_LINE.findall(head.rpartition(b"\n")[0])
        if len(lines_without_comma) < 2:
            return _read_values(file, parser, in_array=True)
    elif (rows := table_rows(_peek_single_object(file), file.path, wanted)) is not None:
        return (_table_record(fields, file.path, number) for number, fields in enumerate(rows, 1))
    elif _OPENS_PRETTY_OBJECT.match(head):
        return _read_values(file, parser, in_array=False)
    return _read_lines(file, parser)


def pipe_opens_with_record(file: InputFile, wanted: Sequence[str]) -> bool:
    """Tell whether a pipe's first line alone shows it to be JSON Lines: an object with text in a wanted column."""
    line = file.stored.peek_line(MAX_RECORD_BYTES)
    # Only the keys matter here. Bad bytes are reported when the line is read as a record.
    line = line.decode(file.encoding, "replace").encode(errors="replace")
    first = _RecordParser(file, ()).parse(line, 1)
    return isinstance(first, Record) and any(isinstance(first.fields.get(name), str) for name in wanted)


def read_json_pipe(file: InputFile, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    """Return the records of JSON Lines in a pipe, each as soon as its line has arrived."""
    file.read_without_peeking()
    return _read_lines(file, _RecordParser(file, wanted))


# One record


class _FloatAsWritten(float):
    """This number prints as it stands in the file, so that the ids 2101.10 and 2101.1 stay different."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _parse_exactly(data: bytes) -> Any:
    """Parse with the standard library, which is slower than orjson but keeps every digit and accepts more."""
    return json.loads(data.decode("utf-8-sig").rstrip("\n\x1a"), parse_float=_FloatAsWritten)


class _RecordParser:
    """Parses one JSON value of a file at a time. Numbers in id columns and in the wanted columns keep their digits."""

    def __init__(self, file: InputFile, wanted: Sequence[str]) -> None:
        self._file = file
        self._exact_columns = {*ID_FIELDS, *wanted}

    def parse(self, data: bytes, line: int, *, strings_are_texts: bool = False) -> Record | Rejected:
        """Return the record that begins at `line`, or the reason why `data` is none."""
        path = self._file.path
        try:
            try:
                value = orjson.loads(data)
            except orjson.JSONDecodeError:  # Python writes NaN and lone surrogates, which orjson refuses.
                value = _parse_exactly(data)
            if isinstance(value, dict):
                fields = fold_keys(value)
                # orjson also makes a float of an integer beyond 64 bits.
                if float in map(type, fields.values()) and self._has_inexact_number(fields):
                    fields = fold_keys(_parse_exactly(data))
                return Record(fields, path, line)
        except UnicodeDecodeError as error:
            return self._file.undecodable(line, line + _lines_before(error))
        except json.JSONDecodeError as error:
            where = f"line {error.lineno} of the record" if b"\n" in data.rstrip() else f"column {error.pos + 1}"
            return Rejected(path, line, f"the record is not valid JSON ({error.msg.removesuffix(' at')} at {where})")
        except (RecursionError, ValueError):
            return Rejected(path, line, "the record is nested too deeply or holds an endless number")
        if isinstance(value, str) and strings_are_texts:
            return Record({"text": value}, path, line)
        if isinstance(value, list) and not strings_are_texts:
            reason = "the record is a list, which names no columns (in pandas, use orient='records')"
            return Rejected(path, line, reason)
        return Rejected(path, line, 'the record is not a JSON object such as {"text": "..."}')

    def _has_inexact_number(self, fields: Mapping[str, Any]) -> bool:
        return any(isinstance(fields.get(name), float) for name in self._exact_columns)


def _lines_before(error: UnicodeDecodeError) -> int:
    """Return the number of whole lines before the bytes that did not decode."""
    return error.object.count(b"\n", 0, error.start)


# Streams of records


def _read_lines(file: InputFile, parser: _RecordParser) -> Iterator[Record | Rejected]:
    """Yield a record for each line that is not blank."""
    for number, line in enumerate(file.raw_lines(), 1):
        if line is None:
            yield Rejected(file.path, number, TOO_LARGE)
        elif line.startswith(b"{") or line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a"):
            yield parser.parse(line, number)


def _read_values(file: InputFile, parser: _RecordParser, *, in_array: bool) -> Iterator[Record | Rejected]:
    """Yield a record for each item of an array, or for each top-level object."""
    strings_are_texts = _OPENS_ARRAY_OF_STRINGS.match(file.head) is not None
    for value in _split_values(file, in_array):
        if value.data is None:
            yield Rejected(file.path, value.line, TOO_LARGE)
        else:
            yield parser.parse(value.data, value.line, strings_are_texts=strings_are_texts)


class _RawValue(NamedTuple):
    """A JSON value begins at `line` and has these bytes, which are None if it is over the limit."""

    line: int
    data: bytes | None


class _ValueBuffer:
    """Gathers the bytes of one value after another, up to the limit, and counts lines."""

    def __init__(self) -> None:
        self.line = 1
        self.first_line = 1  # The line at which the current value begins.
        self.size = 0
        self._parts: list[bytes] = []

    def add(self, data: bytes) -> None:
        """Append bytes to the current value. White space before a value is dropped."""
        self.line += data.count(b"\n")
        if not self.size:
            data = data.lstrip()
            self.first_line = self.line - data.count(b"\n")
        self.size += len(data)
        if self.size > MAX_RECORD_BYTES:
            self._parts.clear()
        elif data:
            self._parts.append(data)

    def flush(self) -> Iterator[_RawValue]:
        """Yield the current value, unless it is empty, and begin the next."""
        if self.size:
            data = b"".join(self._parts) if self.size <= MAX_RECORD_BYTES else None
            self.size, self._parts = 0, []
            yield _RawValue(self.first_line, data)


def _split_values(file: InputFile, in_array: bool) -> Iterator[_RawValue]:
    """Yield each item of an array, or each top-level object, without parsing it.

    Streaming parsers hold every string whole and know no lines, so this scan follows quotes and brackets itself.
    """
    buffer = _ValueBuffer()
    depth = 0
    in_string = array_has_ended = False
    held_back = b""
    for chunk in file.text:
        chunk, held_back = held_back + chunk, b""
        start = position = 0  # The bytes before `start` are in the buffer, and those before `position` are scanned.
        while position < len(chunk) and not array_has_ended:
            if in_string:
                if body := _STRING_BODY.match(chunk, position):
                    position = body.end()
                following = chunk[position : position + 2]
                if following in (b"", b"\\"):  # The string goes on, and an escape may be divided between two chunks.
                    chunk, held_back = chunk[:position], following
                    break
                if not following.startswith(b'"'):
                    line = buffer.line + chunk.count(b"\n", start, position)
                    raise GapsumError(
                        f"{format_location(file.path, line)}: a JSON string is still open at the end of the line. "
                        "Mend its quotes, and write line breaks in it as \\n."
                    )
                in_string = False
                position += 1
            match = _STRUCTURAL_CHARACTER.search(chunk, position)
            if match is None:
                break
            character, position = match[0], match.end()
            if character == b'"':
                in_string = True
            elif character in b"[{":
                depth += 1
            elif character in b"]}":
                depth -= 1
            if in_array and (depth == 0 or (depth == 1 and character in b"[,")):
                buffer.add(chunk[start : match.start()])  # The array's own brackets and commas belong to no item.
                start, array_has_ended = position, depth == 0
                yield from buffer.flush()
            elif not in_array and depth <= 0 and not in_string:
                buffer.add(chunk[start : match.start() if character == b"," else position])
                start, depth = position, 0
                yield from buffer.flush()
        buffer.add(chunk[start:])
        if array_has_ended and buffer.size:
            raise GapsumError(
                f"{format_location(file.path, buffer.first_line)}: there is more after the end of the JSON array. "
                "Keep one array in a file, or write one object to a line."
            )
    if depth or in_string:
        raise GapsumError(
            f"{format_location(file.path)} is cut off, or a bracket is missing: its JSON is still open at the end "
            f"(the last record begins at line {buffer.first_line}). Copy or export it again."
        )
    yield from buffer.flush()


# A whole table in one object, whose rows `json_tables.py` finds


def _peek_single_object(file: InputFile) -> dict[str, Any]:
    """Return the object that is the whole file, or {} if the file is anything else. The file is not used up."""
    size = HEAD_BYTES
    while True:
        data = file.text.peek(size)
        if _NEXT_OBJECT.search(data) or (len(data) > MAX_RECORD_BYTES and not _OPENS_TABLE.match(data)):
            return {}
        if len(data) > _MAX_TABLE_BYTES:
            raise GapsumError(
                f"{format_location(file.path)} is one JSON object of over 500 MB, which cannot be streamed. "
                "Save it as JSON Lines (in pandas: orient='records', lines=True) or Parquet."
            )
        if len(data) < size:
            break
        size = min(4 * size, _MAX_TABLE_BYTES + 1)
    try:
        value = _parse_exactly(data)
    except UnicodeDecodeError as error:
        if len(data) > MAX_RECORD_BYTES:  # Reading the file as records would blame its size.
            raise file.undecodable(1 + _lines_before(error)).error() from error
        return {}
    except (ValueError, RecursionError):  # Reading the file as records will say what is wrong.
        return {}
    return value if isinstance(value, dict) else {}


def _table_record(fields: dict[str, Any], path: str, number: int) -> Record | Rejected:
    size = sum(len(value) for value in fields.values() if isinstance(value, str))
    return Record(fields, path, number) if size <= MAX_RECORD_BYTES else Rejected(path, number, TOO_LARGE)
