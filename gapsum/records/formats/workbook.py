"""Excel workbooks (xlsx). Every cell is text, and a record's line is its row's number."""

import contextlib
import datetime
import itertools
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

from gapsum.records.columns import TEXT_FIELDS, column_names, fields_of, fold
from gapsum.records.formats.csv_header import is_later_header
from gapsum.records.source import Source
from gapsum.records.types import Record, Rejected, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

_SAMPLE_ROWS = 40
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")  # Excel stores a carriage return as _x000D_.

SheetRow = tuple[int, list[str | None]]  # Its number and cells; None stands for an error such as #N/A.


def read_workbook(source: Source, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    import openpyxl

    path = source.path
    with _seekable(source) as file:
        _check_kind(file, path)
        with _quietly(path):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with contextlib.closing(book):
            yield from _records(book, source, wanted)


def _records(book: Any, source: Source, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    path, known = source.path, {*TEXT_FIELDS, *wanted}
    heads = {
        sheet: head for sheet in book.worksheets if (head := [*itertools.islice(_rows(sheet, path), _SAMPLE_ROWS)])
    }
    if not heads:
        return
    headers = {sheet: max(head, key=lambda row: _as_header(row, known)) for sheet, head in heads.items()}
    sheet = max(headers, key=lambda it: (it.sheet_state == "visible", _as_header(headers[it], known)))
    header_line, header = headers[sheet]
    if others := [f"'{other.title}'" for other in heads if other is not sheet]:
        warn(f"{place(path)}: only the sheet '{sheet.title}' is read, and not {', '.join(others)}.")
    if header_line != heads[sheet][0][0]:
        warn(f"{place(path)}: row {header_line} is taken as the header; the rows above are left out.")
    names = column_names(header, wanted)
    for line, cells in _rows(sheet, path):
        if line <= header_line or cells == header:
            continue
        if source.reading > 1 and is_later_header(cells, names, wanted, path, line):
            header, names = cells, column_names(cells, wanted)
        else:
            yield Record(fields_of(names, itertools.chain(cells, itertools.repeat(""))), path, line)


def _as_header(row: SheetRow, known: Collection[str]) -> tuple[bool, bool]:
    """How much a row looks like the header; the first of the best rows is taken."""
    names = [fold(cell) for cell in row[1] if cell and cell.strip()]
    return any(name in known for name in names), len(names) > 1


def _rows(sheet: Any, path: str) -> Iterator[SheetRow]:
    """The rows that are not empty."""
    sheet.reset_dimensions()  # Some programs declare a smaller sheet than they write.
    rows = sheet.iter_rows()
    for number in itertools.count(1):
        with _quietly(path):
            row = next(rows, None)
        if row is None:
            return
        cells = [None if cell.data_type == "e" else _text(cell.value) for cell in row]
        if any(cell is None or cell.strip() for cell in cells):
            yield number, cells


def _text(value: Any) -> str:
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # The digits that Excel keeps.
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


@contextlib.contextmanager
def _seekable(source: Source) -> Iterator[IO[bytes]]:
    if source.file.seekable():
        yield source.file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(source.stored.buffered(), copy)
        yield copy


def _check_kind(file: IO[bytes], path: str) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            if any(name.startswith("xl/workbook") and name.endswith(".xml") for name in archive.namelist()):
                return
    except zipfile.BadZipFile as error:
        raise GapsumError(
            f"{place(path)} is a zip archive or workbook that is cut off or damaged. Copy or download it again."
        ) from error
    raise GapsumError(f"{place(path)} is a zip archive or an Office file, but not xlsx. Unpack it, or save it as CSV.")


@contextlib.contextmanager
def _quietly(path: str) -> Iterator[None]:
    """openpyxl warns of styles that it would not save again, and passes on whatever its parsers raise."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except GapsumError:
        raise
    except Exception as error:
        raise GapsumError(f"{place(path)} is a damaged workbook ({error}). Save it again, or as CSV.") from error
