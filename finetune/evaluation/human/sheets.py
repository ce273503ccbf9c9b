"""Read and validate filled sheets, as spreadsheet programs and the HTML form save them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from finetune.evaluation.human.key import ANSWER_COLUMNS, LETTERS, SheetItem, StudyKey
from gapsum.records import UTF_8, Rejected, find_files, format_location, scan_records
from gapsum.runtime.errors import GapsumError

MARKING_COLUMNS = ("answer", "mark", "check")

# This maps an item's code to its cells by column name. Blank cells are left out.
FilledItems = dict[str, dict[str, str]]


class _FilledCell(NamedTuple):
    """Holds one cell of a sheet that is not blank."""

    # This is the cell's file and line, for messages.
    where: str
    code: str
    column: str
    value: str


def read_sheets(paths: Sequence[str], key: StudyKey, columns: Sequence[str] = (), encoding: str = UTF_8) -> FilledItems:
    """Return the cells in `columns`, by default those that raters fill in. Raise if two rows disagree on an item."""
    filled: FilledItems = {}
    locations: dict[tuple[str, str], str] = {}
    for where, code, column, value in _read_cells(paths, key, columns or ANSWER_COLUMNS[key.task], encoding):
        cells = filled.setdefault(code, {})
        if column in cells and cells[column] != value:
            raise GapsumError(
                f"{locations[code, column]} and {where} give different values for `{column}` of item {code}. "
                "Each rater must fill a sheet of their own; leave out a sheet's older copies."
            )
        cells[column] = value
        locations[code, column] = where

    if key.task == "best-worst":
        for code, cells in filled.items():
            if len(set(cells.values())) < 2:
                first_column = next(iter(cells))
                raise GapsumError(f"{locations[code, first_column]}: `best` and `worst` must be two different letters.")
    return filled


def _read_cells(paths: Sequence[str], key: StudyKey, columns: Sequence[str], encoding: str) -> Iterator[_FilledCell]:
    """Yield the cells in `columns` that are not blank, and raise if a sheet is not from this study."""
    for file in find_files(paths):
        for record in scan_records(file.path, ("item", *columns), encoding=encoding):
            where = format_location(record.file, record.line)
            if isinstance(record, Rejected):
                raise record.error()
            cells = {name: "" if value is None else str(value).strip() for name, value in record.fields.items()}
            if "item" not in cells or cells.keys().isdisjoint(columns):
                raise GapsumError(f"{where}: a sheet of this study has the columns `item` and `{columns[0]}`.")
            code = cells["item"].lower()
            answers = {name: cells[name] for name in columns if cells.get(name)}
            if not code and not answers:
                continue
            if code not in key.items:
                raise GapsumError(f"{where}: the key has no item '{code}'. Is the sheet from another study?")
            for column, text in answers.items():
                yield _FilledCell(where, code, column, _parse_value(column, text, key.items[code], where))


def _parse_value(column: str, text: str, item: SheetItem, where: str) -> str:
    """Return a cell's value in its standard spelling, or raise if the column does not allow that value."""
    if column in ("answer", "check"):
        return text
    if column in ("best", "worst"):
        allowed = list(LETTERS[: len(item.systems)])
        value = text.upper().removeprefix("SUMMARY").strip()
    else:
        allowed = ["0", "0.5", "1"] if column == "mark" else ["1", "2", "3", "4", "5"]
        value = _normalize_number(text)
    if value not in allowed:
        raise GapsumError(f"{where}: `{column}` must be one of {', '.join(allowed)}, not '{text[:40]}'.")
    return value


def _normalize_number(text: str) -> str:
    """Turn "4,0" into "4" and "0,5" into "0.5". Text that is not a number is returned as it is."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return text
    return f"{number:g}"
