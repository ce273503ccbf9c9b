"""Finds the separator and the header row of a CSV or TSV file, from its first lines."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gapsum.records.columns import ID_FIELDS, TEXT_FIELDS, USUAL_FIELDS, fold
from gapsum.records.source import HEAD_BYTES
from gapsum.records.types import place
from gapsum.runtime.errors import GapsumError

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 40
_LONGEST_HEADER_CELL = 200
_COLUMN_NAME = re.compile(r"(\S+ ){0,2}\S*(?<![.!?。])")
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*\n', re.IGNORECASE)
_ROW_NAME = re.compile(r"(\S+ ){0,2}\S{0,40}[^\s.!?。]")


@dataclass(frozen=True)
class CsvShape:
    """How the first lines of a file read with one separator."""

    separator: str
    header_line: int
    titles: int  # Rows with content above the header, a `sep=` line aside.
    named: bool  # The header has a name that the caller knows.
    width: int
    regularity: float  # The share of sampled rows that are as wide as the header.
    names: tuple[str, ...] = ()
    row_names: bool = False  # As R writes them: each row begins with a cell that the header lacks.


def find_shape(head: bytes, known: Collection[str], usual_separator: str, reading: int) -> CsvShape:
    text = re.sub("\r\n?", "\n", head.decode(errors="replace"))
    partial = len(head) == HEAD_BYTES
    if declared := _DECLARED.match(text):
        return _shape("\n" + text[declared.end() :], partial, declared[1], known, reading)
    shapes = [_shape(text, partial, it, known, reading) for it in dict.fromkeys(usual_separator + _SEPARATORS)]
    return max(shapes, key=lambda it: (it.named, it.width > 1, it.regularity > 0.7, -it.titles, it.regularity))


def is_later_header(
    cells: Sequence[str | None], names: Sequence[str], wanted: Sequence[str], path: str, line: int
) -> bool:
    """Tell whether the row is the header of a further file that was joined on, given the column `names` so far.

    A header that lacks a column that is being read raises GapsumError.
    """
    if any(cell and len(cell) > _LONGEST_HEADER_CELL for cell in cells):
        return False
    found = [fold(cell or "") for cell in cells]
    filled = [name for name in found if name]
    if sorted(filled) == sorted(filter(None, names)):
        return True
    has_other_separator = len(filled) == 1
    if has_other_separator:
        filled = [name.strip('" ') for name in re.split(f"[{_SEPARATORS}]", filled[0])]
    known = {name for name in filled if name and (name in USUAL_FIELDS or name in names or name in wanted)}
    if len(known) < 2 or not all(map(_COLUMN_NAME.fullmatch, filled)):
        return False
    used = [name for name in wanted or TEXT_FIELDS if name in names and name not in ID_FIELDS]
    if not has_other_separator and used and all(name in found for name in used):
        return True
    if any(" " in name for name in {*filled} - known) and not known.issuperset(used):  # A short text with labels.
        return False
    raise GapsumError(
        f"{place(path, line)} is a second header, with other columns or another separator. "
        "If files were joined, give them one by one, or make their headers the same."
    )


def _shape(text: str, partial: bool, separator: str, known: Collection[str], reading: int) -> CsvShape:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: list[tuple[int, list[str]]] = []  # first line, cells
    after_gap = {1}
    line = 1
    for cells in itertools.islice(reader, _SAMPLE_ROWS):
        if any(map(str.strip, cells)):
            rows.append((line, [fold(cell) for cell in cells]))
        else:
            after_gap.add(reader.line_num + 1)
        line = reader.line_num + 1
    if partial and len(rows) > 1:
        rows.pop()  # It may go on beyond the sample.
    if not rows:
        return CsvShape(separator, line, 0, False, 0, 0)
    if reading > 1 and _has_row_names([cells for _, cells in rows], text, separator, known):
        line, header = rows[0]
        return CsvShape(separator, line, 0, any(it in known for it in header), len(header) + 1, 1, tuple(header), True)
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    full = [len(cells) == width and sum(map(bool, cells)) >= min(width, 2) for _, cells in rows]
    first_full = full.index(True) if any(full) else 0
    # Below a full row a known name is more likely a value, unless an empty row sets it apart, or the rows
    # above have the gaps that merged cells leave.
    named = [
        index
        for index, (line, cells) in enumerate(rows)
        if any(cell in known for cell in cells)
        and (index <= first_full or line in after_gap or (all(cells) and all("" in it[1:] for _, it in rows[:index])))
        and (width == 1 or sum(map(bool, cells)) > 1 or index >= first_full or not any(full[index + 1 : index + 2]))
    ]
    index = named[0] if named else first_full
    line, header = rows[index]
    regularity = sum(len(cells) == len(header) for _, cells in rows[index:]) / len(rows[index:])
    regularity = regularity if rows[index + 1 :] else 0
    return CsvShape(separator, line, index, bool(named), len(header), regularity, tuple(header))


def _has_row_names(rows: list[list[str]], text: str, separator: str, known: Collection[str]) -> bool:
    """One cell too many in every row may also be a separator within a cell, or after the last."""
    header, *below = rows
    count = sum(map(bool, header))
    if not all(header[:count]) or any(len(it) != len(header) + 1 for it in below) or not any(it[count] for it in below):
        return False
    names = [cells[0] for cells in below]
    if len(set(names)) < len(names) or not all(map(_ROW_NAME.fullmatch, names)):
        return False
    if re.match(r'\s*".*"[,;\t|]?\n"', text):  # R quotes names, unless it is told not to.
        return True
    if all(map(str.isdigit, names)) and (count > 1 or separator == "\t"):
        named = header if separator == "\t" else header[:1]
        return any(name in known for name in named) or all(cells[1].isdigit() for cells in below)
    return separator == "\t" and header[0] in known and not any(" " in name for name in names)
