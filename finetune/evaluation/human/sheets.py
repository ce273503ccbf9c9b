"""Reads filled sheets, as spreadsheets and the form save them."""

from collections.abc import Iterator, Sequence

from finetune.evaluation.human.key import ANSWER_COLUMNS, LETTERS, SheetItem, StudyKey
from gapsum.records import UTF_8, Rejected, find_files, place, scan_records
from gapsum.runtime.errors import GapsumError

MARKING_COLUMNS = ("answer", "mark", "check")

# What each row's cells hold, by its code and their column. Blank cells are left out.
Filled = dict[str, dict[str, str]]


def read_sheets(paths: Sequence[str], key: StudyKey, columns: Sequence[str] = (), encoding: str = UTF_8) -> Filled:
    filled: Filled = {}
    places: dict[tuple[str, str], str] = {}
    for where, code, column, value in _cells(paths, key, columns or ANSWER_COLUMNS[key.task], encoding):
        if filled.setdefault(code, {}).setdefault(column, value) != value:
            raise GapsumError(
                f"{places[code, column]} and {where} give different values for `{column}` of item {code}. "
                "Each rater must fill a sheet of their own; leave out a sheet's older copies."
            )
        places[code, column] = where
    for code, cells in filled.items() if key.task == "best-worst" else ():
        if len(set(cells.values())) < 2:
            raise GapsumError(f"{places[code, next(iter(cells))]}: `best` and `worst` must be two different letters.")
    return filled


def _cells(
    paths: Sequence[str], key: StudyKey, columns: Sequence[str], encoding: str
) -> Iterator[tuple[str, str, str, str]]:
    for file in find_files(paths):
        for record in scan_records(file.path, ("item", *columns), encoding=encoding):
            where = place(record.file, record.line)
            if isinstance(record, Rejected):
                raise record.error()
            cells = {name: "" if value is None else str(value).strip() for name, value in record.fields.items()}
            if "item" not in cells or cells.keys().isdisjoint(columns):
                raise GapsumError(f"{where}: a sheet of this study has the columns `item` and `{columns[0]}`.")
            code, given = cells["item"].lower(), {name: cells[name] for name in columns if cells.get(name)}
            if code not in key.items and (code or given):
                raise GapsumError(f"{where}: the key has no item '{code}'. Is the sheet from another study?")
            for column, text in given.items():
                yield where, code, column, _value(column, text, key.items[code], where)


def _value(column: str, text: str, item: SheetItem, where: str) -> str:
    if column in ("answer", "check"):
        return text
    if column in ("best", "worst"):
        allowed, value = list(LETTERS[: len(item.systems)]), text.upper().removeprefix("SUMMARY").strip()
    else:
        allowed = ["0", "0.5", "1"] if column == "mark" else list("12345")
        try:
            value = f"{float(text.replace(',', '.')):g}"
        except ValueError:
            value = text
    if value not in allowed:
        raise GapsumError(f"{where}: `{column}` must be one of {', '.join(allowed)}, not '{text[:40]}'.")
    return value
