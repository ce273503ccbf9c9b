"""Reads CSV, TSV and Markdown tables, and finds their separator and header row.

Python's `csv` module splits the rows. What it lacks is here: title rows, joined files, a limit on a row's size, and
carrying on after a stray quote.
"""

import csv
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gapsum.records.columns import ID_FIELDS, TEXT_FIELDS, USUAL_FIELDS, column_names, fold_name, row_fields
from gapsum.records.compression import Chunks
from gapsum.records.input_file import HEAD_BYTES, InputFile, decode_line, normalize_line_ends
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Record, Rejected, format_location
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 40
_MAX_HEADER_CELL_CHARACTERS = 200
# Excel lets a first line such as "sep=;" declare the separator.
_DECLARED_SEPARATOR = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*\n', re.IGNORECASE)
# Names of columns and of rows have up to three words, and do not end as sentences.
_COLUMN_NAME = re.compile(r"(\S+ ){0,2}\S*(?<![.!?。])")
_ROW_NAME = re.compile(r"(\S+ ){0,2}\S{0,40}[^\s.!?。]")
# This is the line below the header of a table that was drawn in text: "|---|:-:|", "----+----" or "---- ----".
_DASHED_LINE = re.compile(r"(?=[-=─:+|┼├┤┌┬┐,;\s]+$)(?:.*[-=─]{3}|.*- ?:? ?\|).*")
_BAD_QUOTE = 'a quote is out of place or never closed; put the cell in quotes, and write each quote inside it as ""'


class _Row(NamedTuple):
    """A row has these cells, and begins at this line."""

    line: int
    cells: list[str]


@dataclass(frozen=True, kw_only=True)
class _Layout:
    """A layout says how the first lines of a file read with one separator."""

    separator: str
    header_line: int
    names: tuple[str, ...] = ()  # The header's folded cells.
    has_known_name: bool = False  # One of them is a name that the caller knows.
    title_rows: int = 0  # The number of rows with content above the header, not counting a `sep=` line.
    width: int = 0
    regularity: float = 0  # The share of the sampled rows that are as wide as the header.
    has_row_names: bool = False  # As R writes them: each row begins with a cell that the header lacks.

    @property
    def plausibility(self) -> tuple[bool, bool, bool, int, float]:
        """The layout with the highest plausibility is taken."""
        return self.has_known_name, self.width > 1, self.regularity > 0.7, -self.title_rows, self.regularity


def read_table(file: InputFile, wanted: Sequence[str], *, separator: str) -> Iterator[Record | Rejected]:
    """Yield a record for each row below the header. `separator` is taken unless another fits the file better."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    layout = _find_layout(file.head, {*TEXT_FIELDS, *wanted}, separator)
    rows = _markdown_rows(file, layout) if _is_markdown(file, layout) else _CsvRows(file, layout)
    if layout.title_rows:
        warn(
            f"{format_location(file.path)}: line {layout.header_line} is taken as the header; the lines above are "
            "left out."
        )
    header: _Header | None = None
    has_short_rows = False
    for row in rows:
        if isinstance(row, Rejected):
            if header is None:
                raise row.error()
            yield row
        elif _is_empty(row.cells) or (header and row.cells == header.cells):  # Joined files repeat their header.
            continue
        elif header is None or is_later_header(row.cells, header.names, wanted, file.path, row.line):
            header = _Header(row.cells, wanted, layout.has_row_names)
        elif not header.accepts(row.cells):
            reason = (
                f"the header has {len(header.cells)} cells and this row {len(row.cells)}; "
                f"a cell that holds {layout.separator!r} or a line break must be in quotes"
            )
            yield Rejected(file.path, row.line, reason)
        else:
            if not has_short_rows and any(header.names[len(row.cells) :]):
                has_short_rows = True
                say(
                    f"{format_location(file.path, row.line)}: rows that are shorter than the header end in empty cells."
                )
            yield Record(row_fields(header.names, row.cells), file.path, row.line)


def _is_empty(cells: list[str]) -> bool:
    """Tell whether a row has no content. The closing fence of a table that was copied from Markdown has none."""
    return cells == ["```"] or not any(cell.strip(" \t\n\xa0\x1a") for cell in cells)


class _Header:
    """A header row names the columns, and decides how many cells the rows below it may have."""

    def __init__(self, cells: list[str], wanted: Sequence[str], has_row_names: bool) -> None:
        self.cells = cells
        self.names = column_names(cells, wanted)
        if has_row_names:
            self.names.insert(0, "")
        # Programs leave out the empty cells at the end of a row, but a row that ends before its text is broken.
        text_column = next((name for name in wanted or TEXT_FIELDS if name in self.names), None)
        if text_column is None or has_row_names:
            self._min_width = len(self.names)
        else:
            self._min_width = self.names.index(text_column) + 1
        self._first_row_width: int | None = None

    def accepts(self, cells: Sequence[str]) -> bool:
        """Tell whether the next row has a fitting number of cells."""
        if self._first_row_width is None:
            self._first_row_width = len(cells)
        if len(cells) <= len(self.names):
            return len(cells) >= self._min_width
        # Empty cells past the last column are harmless if the first row has them too. In one row they betray a shift.
        return len(cells) == self._first_row_width and not any(cells[len(self.names) :])


def is_later_header(
    cells: Sequence[str | None], names: Sequence[str], wanted: Sequence[str], path: str, line: int
) -> bool:
    """Tell whether the row is the header of a further file that was joined on, given the column `names` so far.

    Raises GapsumError for a header that has another separator, or lacks a column that is being read.
    """
    if any(cell and len(cell) > _MAX_HEADER_CELL_CHARACTERS for cell in cells):
        return False
    new_names = [name for cell in cells if (name := fold_name(cell or ""))]
    if sorted(new_names) == sorted(filter(None, names)):
        return True
    has_other_separator = len(new_names) == 1
    if has_other_separator:
        new_names = [name.strip('" ') for name in re.split(f"[{_SEPARATORS}]", new_names[0])]
    known = {name for name in new_names if name and (name in USUAL_FIELDS or name in names or name in wanted)}
    if len(known) < 2 or not all(map(_COLUMN_NAME.fullmatch, new_names)):
        return False
    being_read = [name for name in wanted or TEXT_FIELDS if name in names and name not in ID_FIELDS]
    if not has_other_separator and being_read and known.issuperset(being_read):
        return True
    has_phrase = any(" " in name for name in new_names if name not in known)
    if has_phrase and not known.issuperset(being_read):  # This is a row with a short text and labels.
        return False
    raise GapsumError(
        f"{format_location(path, line)} is a second header, with other columns or another separator. "
        "If files were joined, give them one by one, or make their headers the same."
    )


# Finding the separator and the header


def looks_like_table(head: bytes, wanted: Sequence[str]) -> bool:
    """Tell whether a file whose name gives no format begins with a table's header."""
    first_line = head[:1000].partition(b"\n")[0].decode(errors="replace").casefold()
    known = {*TEXT_FIELDS, *wanted}
    if not any(name in first_line for name in known | USUAL_FIELDS):
        return False
    layout = _find_layout(head, known, "\t")
    if layout.header_line != 1 or layout.width < 2:
        return False
    has_one_word_names = all(re.fullmatch(r"\S*", name) for name in layout.names)
    if has_one_word_names and layout.regularity and len((known | USUAL_FIELDS).intersection(layout.names)) > 1:
        return True
    if layout.separator != "\t" and f"{layout.separator} " in first_line:  # Prose, as in "Text, images, and video".
        return False
    return layout.has_known_name and layout.regularity > 0.8


def _find_layout(head: bytes, known: Collection[str], usual_separator: str) -> _Layout:
    """Try each separator on the head of a file, and return the most plausible layout."""
    text = re.sub("\r\n?", "\n", head.decode(errors="replace"))  # Bad bytes are reported when their row is read.
    is_partial = len(head) == HEAD_BYTES
    if declared := _DECLARED_SEPARATOR.match(text):
        return _layout_with(declared[1], "\n" + text[declared.end() :], known, is_partial)
    separators = dict.fromkeys(usual_separator + _SEPARATORS)
    layouts = [_layout_with(separator, text, known, is_partial) for separator in separators]
    return max(layouts, key=lambda layout: layout.plausibility)


def _layout_with(separator: str, text: str, known: Collection[str], is_partial: bool) -> _Layout:
    """Return the layout of `text` under one separator. If `is_partial`, the file goes on after the text."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: list[_Row] = []
    lines_after_gap = {1}
    line = 1
    for cells in itertools.islice(reader, _SAMPLE_ROWS):
        if any(map(str.strip, cells)):
            rows.append(_Row(line, [fold_name(cell) for cell in cells]))
        else:
            lines_after_gap.add(reader.line_num + 1)
        line = reader.line_num + 1
    if is_partial and len(rows) > 1:
        rows.pop()  # The last row may go on beyond the sample.
    if not rows:
        return _Layout(separator=separator, header_line=line)

    if _has_row_names(rows, text, separator, known):
        header = rows[0]
        return _Layout(
            separator=separator,
            header_line=header.line,
            names=tuple(header.cells),
            has_known_name=any(name in known for name in header.cells),
            width=len(header.cells) + 1,
            regularity=1,
            has_row_names=True,
        )
    title_rows, has_known_name = _find_header(rows, lines_after_gap, known)
    header, *body = rows[title_rows:]
    rows_as_wide = sum(len(row.cells) == len(header.cells) for row in (header, *body))
    return _Layout(
        separator=separator,
        header_line=header.line,
        names=tuple(header.cells),
        has_known_name=has_known_name,
        title_rows=title_rows,
        width=len(header.cells),
        regularity=rows_as_wide / (1 + len(body)) if body else 0,
    )


def _find_header(rows: Sequence[_Row], lines_after_gap: Collection[int], known: Collection[str]) -> tuple[int, bool]:
    """Return the index of the header among the rows, and whether a known column name gave it away.

    Without such a name, the header is the first full row: one of the usual width, with at least two filled cells.
    """
    [(width, _)] = Counter(len(row.cells) for row in rows).most_common(1)
    filled_cells = [sum(map(bool, row.cells)) for row in rows]
    full_rows = [i for i, row in enumerate(rows) if len(row.cells) == width and filled_cells[i] >= min(width, 2)]
    first_full = full_rows[0] if full_rows else 0
    for index, row in enumerate(rows):
        if not any(cell in known for cell in row.cells):
            continue
        # Below a full row a known name is more likely a value, unless an empty row sets it apart, or the rows
        # above have the gaps that merged cells leave.
        follows_merged_cells = all(row.cells) and all("" in above.cells[1:] for above in rows[:index])
        may_be_header = index <= first_full or row.line in lines_after_gap or follows_merged_cells
        # A lone word such as "Summary" just above the first full row is a title.
        is_title = width > 1 and filled_cells[index] <= 1 and index + 1 == first_full
        if may_be_header and not is_title:
            return index, True
    return first_full, False


def _has_row_names(rows: Sequence[_Row], text: str, separator: str, known: Collection[str]) -> bool:
    """Tell whether each row begins with a name that has no column in the header, as R writes tables.

    One cell too many in every row may also come from a separator within a cell, or after the last one.
    """
    header, *body = (row.cells for row in rows)
    name_count = sum(map(bool, header))
    if not all(header[:name_count]) or any(len(cells) != len(header) + 1 for cells in body):
        return False
    if not any(cells[name_count] for cells in body):
        return False
    row_names = [cells[0] for cells in body]
    if len(set(row_names)) < len(row_names) or not all(map(_ROW_NAME.fullmatch, row_names)):
        return False
    if re.match(r'\s*".*"[,;\t|]?\n"', text):  # R quotes all names, unless it is told not to.
        return True
    if all(map(str.isdigit, row_names)) and (name_count > 1 or separator == "\t"):
        telling_names = header if separator == "\t" else header[:1]
        return any(name in known for name in telling_names) or all(cells[1].isdigit() for cells in body)
    return separator == "\t" and header[0] in known and not any(" " in name for name in row_names)


# Splitting the text into rows


def _is_markdown(file: InputFile, layout: _Layout) -> bool:
    """Tell whether the table is Markdown. Other drawn tables are refused, since their cells may be wrapped or cut."""
    lines = file.head.decode(errors="replace").split("\n", layout.header_line + 1)
    below_header = lines[layout.header_line] if len(lines) > layout.header_line else ""
    is_framed = lines[0].startswith(("+", "┌")) and _DASHED_LINE.match(lines[0])
    if not is_framed and not _DASHED_LINE.match(below_header):
        return False
    if not is_framed and "|" in below_header and "+" not in below_header:
        return True
    raise GapsumError(
        f"{format_location(file.path)} is a table that was drawn for the screen, with lines of dashes. "
        "Export it as CSV, or remove those lines."
    )


def _markdown_rows(file: InputFile, layout: _Layout) -> Iterator[_Row | Rejected]:
    """Yield the rows of a Markdown table from its header on. Markdown has escapes and no quoting."""
    for number, line in itertools.islice(enumerate(file.lines(), 1), layout.header_line - 1, None):
        if isinstance(line, Rejected):
            yield line
        elif "|" not in line and line.strip():
            reason = "the line is not a row of the Markdown table; keep only the table in the file"
            yield Rejected(file.path, number, reason)
        elif not _DASHED_LINE.match(line):
            cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|"))
            if not cells[-1]:
                cells.pop()
            yield _Row(number, [cell.strip().replace("\\|", "|") for cell in cells])


class _RowTooLargeError(Exception):
    """The lines of one row have passed MAX_RECORD_BYTES."""


class _CsvRows:
    """Yields the rows of a CSV or TSV file from its header on. A bad row costs only itself wherever possible."""

    def __init__(self, file: InputFile, layout: _Layout) -> None:
        self._file = file
        self._separator = layout.separator
        self._width = layout.width
        self._has_backslash_escapes = layout.has_row_names  # R's write.table puts a backslash before a quote.
        self._stream = Chunks(normalize_line_ends(file.text, lone_returns=True)).buffered()
        self._lines_to_reread: deque[bytes] = deque()  # A stray quote has swallowed these.
        # The current row: where it begins, its lines so far, their size, and the first that did not decode.
        self._line = layout.header_line
        self._row_lines: list[bytes] = []
        self._row_bytes = 0
        self._undecodable_line: int | None = None
        for _ in range(layout.header_line - 1):
            self._stream.readline(HEAD_BYTES)

    def __iter__(self) -> Iterator[_Row | Rejected]:
        while True:
            self._row_lines, self._row_bytes, self._undecodable_line = [], 0, None
            row = self._read_row()
            if row is None:
                return
            if self._undecodable_line is not None:
                row = self._file.undecodable(row.line, self._undecodable_line)
            self._line += len(self._row_lines)
            yield row

    def _read_row(self) -> _Row | Rejected | None:
        """Return the next row, or None at the end of the file."""
        # Each row gets a new reader, since lines may be handed back after a reader has met the end of the file.
        lines = iter(self._take_line, "")
        reader = csv.reader(lines, delimiter=self._separator, strict=True, skipinitialspace=True)
        try:
            cells = next(reader, None)
        except csv.Error:
            return self._reread_without_quoting()
        except _RowTooLargeError:
            return self._reread_without_quoting() if self._has_swallowed_rows() else self._skip_large_row()
        if cells is None:
            return None
        # In TSV without quoting, two stray quotes can seem to enclose several whole rows.
        if self._separator == "\t" and len(self._row_lines) > 1 and all(map(self._is_whole_row, self._row_lines)):
            return self._reread_without_quoting()
        return _Row(self._line, cells)

    def _read_line(self, max_bytes: int) -> bytes:
        return self._lines_to_reread.popleft() if self._lines_to_reread else self._stream.readline(max_bytes)

    def _take_line(self) -> str:
        """Add the next line to the current row, and return its text for `csv.reader`; "" at the end of the file."""
        line = self._read_line(MAX_RECORD_BYTES + 1)
        if not line:
            return ""
        self._row_lines.append(line)
        self._row_bytes += len(line)
        if self._row_bytes > MAX_RECORD_BYTES:
            raise _RowTooLargeError
        text = decode_line(line)
        if text is None:
            if self._undecodable_line is None:
                self._undecodable_line = self._line + len(self._row_lines) - 1
            text = line.decode(errors="replace")  # The row is rejected, but its quotes still show where it ends.
        return text.replace('\\"', '""') if self._has_backslash_escapes else text

    def _is_whole_row(self, line: bytes) -> bool:
        """Tell whether the line could be a row by itself."""
        if self._width < 2:
            return False
        if self._separator == "\t" or b'"' not in line:
            return line.count(self._separator.encode()) == self._width - 1
        cells = next(csv.reader([line[:MAX_RECORD_BYTES].decode(errors="replace")], delimiter=self._separator))
        return len(cells) == self._width

    def _has_swallowed_rows(self) -> bool:
        """Tell whether the current row is so large only because a stray quote has joined whole rows to it."""
        later_lines = [line for line in self._row_lines[1:] if line.strip()]
        return bool(later_lines) and self._row_lines[-1].endswith(b"\n") and all(map(self._is_whole_row, later_lines))

    def _reread_without_quoting(self) -> _Row | Rejected:
        """Take only the first line of a row whose quotes do not add up, and hand the other lines back.

        TSV is often written without quoting, so there the line is split at its tabs. In CSV it is rejected.
        """
        first_line, *later_lines = self._row_lines
        is_unquoted_tsv = self._separator == "\t" and first_line.count(b"\t") == self._width - 1
        if not is_unquoted_tsv and not all(self._is_whole_row(line) for line in later_lines if line.strip()):
            raise self._unclosed_quote_error()
        self._lines_to_reread.extendleft(reversed(later_lines))
        self._row_lines, self._undecodable_line = [first_line], None
        text = decode_line(first_line)
        if text is None:
            return self._file.undecodable(self._line)
        if is_unquoted_tsv:
            return _Row(self._line, text.removesuffix("\n").split("\t"))
        return Rejected(self._file.path, self._line, _BAD_QUOTE)

    def _skip_large_row(self) -> Rejected:
        """Read on in pieces to the end of a row that is over the limit: the first line end outside quotes."""
        piece = self._row_lines[-1]
        is_quoted = len(self._row_lines) > 1 or piece.startswith(b'"') or f'{self._separator}"'.encode() in piece
        quote_count = sum(line.count(b'"') for line in self._row_lines)
        line_count = sum(line.endswith(b"\n") for line in self._row_lines)
        self._row_lines, self._undecodable_line = [], None
        while True:
            is_inside_quotes = is_quoted and quote_count % 2 == 1
            if not piece or (piece.endswith(b"\n") and not is_inside_quotes):
                break
            piece = self._read_line(HEAD_BYTES)
            quote_count += piece.count(b'"')
            line_count += piece.endswith(b"\n")
        if is_inside_quotes:
            raise self._unclosed_quote_error()
        rejected = Rejected(self._file.path, self._line, TOO_LARGE)
        self._line += line_count
        return rejected

    def _unclosed_quote_error(self) -> GapsumError:
        return GapsumError(
            f"{format_location(self._file.path, self._line)}: a quote in this row is out of place or never closed, so "
            "the "
            'rows after it cannot be told apart. Write each quote inside a cell as "", or, if the file is cut off, '
            "copy it again."
        )
