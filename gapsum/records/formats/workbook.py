"""Reads Excel workbooks (xlsx). Every cell is text, and a record's line is the number of its row."""

import contextlib
import datetime
import itertools
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any, NamedTuple

from gapsum.records.columns import TEXT_FIELDS, column_names, fold_name, row_fields
from gapsum.records.formats.csv import is_later_header
from gapsum.records.input_file import InputFile
from gapsum.records.types import Record, Rejected, format_location
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

_SAMPLE_ROWS = 40
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")  # Excel stores a carriage return as _x000D_.


class _SheetRow(NamedTuple):
    """A row of a sheet has this number and these cells. None stands for an error such as #N/A."""

    number: int
    cells: list[str | None]


def read_workbook(file: InputFile, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    """Yield a record for each row below the header, in the one sheet that looks most like the data."""
    import openpyxl

    with _seekable_stream(file) as stream:
        _require_xlsx(stream, file.path)
        with _openpyxl_errors(file.path):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        with contextlib.closing(book):
            yield from _read_best_sheet(book, file.path, wanted)


def _read_best_sheet(book: Any, path: str, wanted: Sequence[str]) -> Iterator[Record]:
    known = {*TEXT_FIELDS, *wanted}
    samples = {sheet: list(itertools.islice(_rows(sheet, path), _SAMPLE_ROWS)) for sheet in book.worksheets}
    headers = {
        sheet: max(rows, key=lambda row: _likeness_to_header(row, known)) for sheet, rows in samples.items() if rows
    }
    if not headers:
        return
    sheet = max(headers, key=lambda sheet: (sheet.sheet_state == "visible", _likeness_to_header(headers[sheet], known)))
    header = headers[sheet]
    if other_titles := [f"'{other.title}'" for other in headers if other is not sheet]:
        warn(f"{format_location(path)}: only the sheet '{sheet.title}' is read, and not {', '.join(other_titles)}.")
    if header.number != samples[sheet][0].number:
        warn(f"{format_location(path)}: row {header.number} is taken as the header; the rows above are left out.")

    names = column_names(header.cells, wanted)
    for row in _rows(sheet, path):
        if row.number <= header.number or row.cells == header.cells:
            continue
        if is_later_header(row.cells, names, wanted, path, row.number):
            header, names = row, column_names(row.cells, wanted)
        else:
            yield Record(row_fields(names, row.cells), path, row.number)


def _likeness_to_header(row: _SheetRow, known: Collection[str]) -> tuple[bool, bool]:
    """Return a sort key that is higher the more a row looks like a header. The first of the best rows is taken."""
    names = [fold_name(cell) for cell in row.cells if cell and cell.strip()]
    has_known_name = any(name in known for name in names)
    return has_known_name, len(names) > 1


def _rows(sheet: Any, path: str) -> Iterator[_SheetRow]:
    """Yield the rows of a sheet that are not empty."""
    sheet.reset_dimensions()  # Some programs declare a smaller sheet than they write.
    rows = sheet.iter_rows()
    for number in itertools.count(1):
        with _openpyxl_errors(path):
            row = next(rows, None)
        if row is None:
            return
        cells = [None if cell.data_type == "e" else _format_value(cell.value) for cell in row]
        if any(cell is None or cell.strip() for cell in cells):
            yield _SheetRow(number, cells)


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel keeps 15 digits.
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


@contextlib.contextmanager
def _seekable_stream(file: InputFile) -> Iterator[IO[bytes]]:
    """Yield the file's stream, or a temporary copy of a pipe, since a zip archive is read from its end."""
    if file.stream.seekable():
        yield file.stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file.stored.buffered(), copy)
        yield copy


def _require_xlsx(stream: IO[bytes], path: str) -> None:
    try:
        with zipfile.ZipFile(stream) as archive:
            if any(name.startswith("xl/workbook") and name.endswith(".xml") for name in archive.namelist()):
                return
    except zipfile.BadZipFile as error:
        raise GapsumError(
            f"{format_location(path)} is a zip archive or workbook that is cut off or damaged. Copy or download it "
            "again."
        ) from error
    raise GapsumError(
        f"{format_location(path)} is a zip archive or an Office file, but not xlsx. Unpack it, or save it as CSV."
    )


@contextlib.contextmanager
def _openpyxl_errors(path: str) -> Iterator[None]:
    """Turn whatever openpyxl's parsers raise into a message, and hide its warnings about styles that it cannot save."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except GapsumError:
        raise
    except Exception as error:
        raise GapsumError(
            f"{format_location(path)} is a damaged workbook ({error}). Save it again, or as CSV."
        ) from error
