"""CSV and TSV."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence

from gapsum.records.columns import TEXT_FIELDS, USUAL_FIELDS, column_names, fields_of
from gapsum.records.compression import Chunks
from gapsum.records.formats.csv_header import CsvShape, find_shape, is_later_header
from gapsum.records.formats.plain import decoded_lines
from gapsum.records.source import HEAD_BYTES, NOT_UTF8, Source, with_line_feeds
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Record, Rejected, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn

_BAD_QUOTE = 'a quote is out of place or never closed; put the cell in quotes, and write each quote inside it as ""'
# The line below the header of a table that was drawn in text: "|---|:-:|", "----+----" or "---- ----".
_RULE = re.compile(r"(?=[-=─:+|┼├┤┌┬┐,;\s]+$)(?:.*[-=─]{3}|.*- ?:? ?\|).*")


class _TooLargeError(Exception):
    pass


def looks_like_table(head: bytes, wanted: Sequence[str], reading: int) -> bool:
    """For a file whose name does not say so."""
    first_line = head[:1000].partition(b"\n")[0].decode(errors="replace").casefold()
    known = {*TEXT_FIELDS, *wanted}
    if not any(name in first_line for name in known | USUAL_FIELDS):
        return False
    shape = find_shape(head, known, "\t", reading)
    if shape.header_line != 1 or shape.width < 2:
        return False
    if reading > 1:
        is_header = all(re.fullmatch(r"\S*", name) for name in shape.names)
        if is_header and shape.regularity and len((known | USUAL_FIELDS).intersection(shape.names)) > 1:
            return True
        if shape.separator != "\t" and f"{shape.separator} " in first_line:  # Prose, as in "Text, images, and video".
            return False
    return shape.named and shape.regularity > 0.8


def read_table(source: Source, wanted: Sequence[str], *, separator: str) -> Iterator[Record | Rejected]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    shape = find_shape(source.text.peek(HEAD_BYTES), {*TEXT_FIELDS, *wanted}, separator, source.reading)
    is_markdown = source.reading > 1 and _is_markdown(source, shape)
    if shape.titles:
        warn(f"{place(source.path)}: line {shape.header_line} is taken as the header; the lines above are left out.")
    header: list[str] = []
    names: list[str] = []
    least_width = padded_width = 0
    has_short_rows = False
    for line, cells in _markdown_rows(source, shape) if is_markdown else _CsvRows(source, shape):
        if isinstance(cells, str):
            if not header:
                raise GapsumError(f"{place(source.path, line)}: {cells}.")
            yield Rejected(source.path, line, cells)
        elif cells == header or not any(cell.strip(" \t\n\xa0\x1a") for cell in cells):
            continue  # Joined files repeat their header.
        elif not header or (source.reading > 1 and is_later_header(cells, names, wanted, source.path, line)):
            header, names, padded_width = cells, [""] * shape.row_names + column_names(cells, wanted), 0
            # Programs leave out the empty cells at the end of a row. One that ends before its text is broken.
            needed = [names.index(name) + 1 for name in wanted or TEXT_FIELDS if name in names]
            least_width = needed[0] if needed and source.reading > 1 and not shape.row_names else len(names)
        else:
            # Empty cells past the last column are harmless only as a habit: in one row they betray a shift.
            padded_width = padded_width or len(cells)
            is_padded = len(names) < len(cells) == padded_width and not any(cells[len(names) :])
            if not least_width <= len(cells) <= len(names) and not is_padded:
                yield Rejected(
                    source.path,
                    line,
                    f"the header has {len(header)} cells and this row {len(cells)}; "
                    f"a cell that holds {shape.separator!r} or a line break must be in quotes",
                )
                continue
            if not has_short_rows and any(names[len(cells) :]):
                has_short_rows = True
                say(f"{place(source.path, line)}: rows that are shorter than the header end in empty cells.")
            yield Record(fields_of(names, itertools.chain(cells, itertools.repeat(""))), source.path, line)


def _is_markdown(source: Source, shape: CsvShape) -> bool:
    """Other drawn tables are refused, since their cells may be wrapped or cut to fit."""
    lines = source.text.peek(HEAD_BYTES).decode(errors="replace").split("\n", shape.header_line + 1)
    below_header = lines[shape.header_line] if len(lines) > shape.header_line else ""
    is_framed = lines[0].startswith(("+", "┌")) and _RULE.match(lines[0])
    if not is_framed and not _RULE.match(below_header):
        return False
    if not is_framed and "|" in below_header and "+" not in below_header:
        return True
    raise GapsumError(
        f"{place(source.path)} is a table that was drawn for the screen, with lines of dashes. "
        "Export it as CSV, or remove those lines."
    )


def _markdown_rows(source: Source, shape: CsvShape) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each row's line, with its cells or the reason why it has none. Markdown has escapes and no quoting."""
    for number, line in itertools.islice(enumerate(decoded_lines(source), 1), shape.header_line - 1, None):
        if isinstance(line, Rejected):
            yield number, line.reason
        elif "|" not in line and line.strip():
            yield number, "the line is not a row of the Markdown table; keep only the table in the file"
        elif not _RULE.match(line):
            cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|"))
            cells = cells if cells[-1] else cells[:-1]
            yield number, [cell.strip().replace("\\|", "|") for cell in cells]


class _CsvRows:
    """Yields each row's first line, with its cells or the reason why it has none."""

    def __init__(self, source: Source, shape: CsvShape) -> None:
        self._source, self._separator, self._width, self._line = source, shape.separator, shape.width, shape.header_line
        self._is_from_r = shape.row_names  # R's write.table puts a backslash before a quote.
        self._stream = Chunks(with_line_feeds(source.text, lone_returns=True)).buffered()
        self._taken: list[bytes] = []  # The lines of the current row.
        self._returned: deque[bytes] = deque()  # Lines that a stray quote swallowed, to be read again.
        self._size = 0
        self._decoded = True
        for _ in range(shape.header_line - 1):
            self._stream.readline(HEAD_BYTES)

    def __iter__(self) -> Iterator[tuple[int, list[str] | str]]:
        while True:
            # A new reader for each row, since lines may be handed back after one has met the end of the file.
            reader = csv.reader(iter(self._feed, ""), delimiter=self._separator, strict=True, skipinitialspace=True)
            self._taken, self._size, self._decoded = [], 0, True
            line = self._line
            row: list[str] | str
            try:
                row = next(reader)
                if self._separator == "\t" and len(self._taken) > 1 and all(map(self._is_row, self._taken)):
                    row = self._without_quoting()
            except StopIteration:
                return
            except csv.Error:
                row = self._without_quoting()
            except _TooLargeError:
                row = self._without_quoting() if self._swallowed_rows() else self._pass_large_row()
            self._line += len(self._taken)
            yield line, row if self._decoded else NOT_UTF8

    def _next_line(self, limit: int) -> bytes:
        return self._returned.popleft() if self._returned else self._stream.readline(limit)

    def _feed(self) -> str:
        line = self._next_line(MAX_RECORD_BYTES + 1)
        if not line:
            return ""
        self._taken.append(line)
        self._size += len(line)
        if self._size > MAX_RECORD_BYTES:
            raise _TooLargeError
        text = self._source.decode(line)
        if text is None:
            self._decoded = False
        text = text or line.decode("latin-1")
        return text.replace('\\"', '""') if self._is_from_r else text

    def _is_row(self, line: bytes) -> bool:
        """Whether the line could be a whole row by itself."""
        if self._separator == "\t" or b'"' not in line:
            return self._width > 1 and line.count(self._separator.encode()) == self._width - 1
        cells = next(csv.reader([line[:MAX_RECORD_BYTES].decode("latin-1")], delimiter=self._separator))
        return len(cells) == self._width > 1

    def _swallowed_rows(self) -> bool:
        later = [line for line in self._taken[1:] if line.strip()]
        return bool(later) and self._taken[-1].endswith(b"\n") and all(map(self._is_row, later))

    def _without_quoting(self) -> list[str] | str:
        """Take only the first line of a row whose quotes do not add up. TSV is often written without quoting."""
        first, *later = self._taken
        literal = self._separator == "\t" and first.count(b"\t") == self._width - 1
        if not literal and not all(self._is_row(line) for line in later if line.strip()):
            raise self._lost()
        self._returned.extendleft(reversed(later))
        self._taken = [first]
        text = self._source.decode(first)
        self._decoded = text is not None
        return (text or "").removesuffix("\n").split("\t") if literal else _BAD_QUOTE

    def _pass_large_row(self) -> str:
        piece = self._taken[-1]
        quotes = sum(line.count(b'"') for line in self._taken)
        quoted = len(self._taken) > 1 or piece.startswith(b'"') or f'{self._separator}"'.encode() in piece
        lines = sum(line.endswith(b"\n") for line in self._taken)
        self._taken, self._decoded = [], True
        while piece and not (piece.endswith(b"\n") and not (quoted and quotes % 2)):
            piece = self._next_line(HEAD_BYTES)
            quotes += piece.count(b'"')
            lines += piece.endswith(b"\n")
        if quoted and quotes % 2:
            raise self._lost()
        self._line += lines
        return TOO_LARGE

    def _lost(self) -> GapsumError:
        return GapsumError(
            f"{place(self._source.path, self._line)}: a quote in this row is out of place or never closed, so the "
            'rows after it cannot be told apart. Write each quote inside a cell as "", or, if the file is cut off, '
            "copy it again."
        )
