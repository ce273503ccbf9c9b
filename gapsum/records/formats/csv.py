"""CSV and TSV."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence

from gapsum.records.columns import TEXT_FIELDS, header_names
from gapsum.records.compression import Chunks
from gapsum.records.formats.csv_header import find_shape
from gapsum.records.source import HEAD_BYTES, NOT_UTF8, Source, with_line_feeds
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Record, Rejected, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

_BAD_QUOTE = 'a quote is out of place or never closed; put the cell in quotes, and write each quote inside it as ""'


class _TooLargeError(Exception):
    pass


def looks_like_table(head: bytes, wanted: Sequence[str]) -> bool:
    first_line = head[:1000].partition(b"\n")[0].decode(errors="replace").casefold()
    known = {*TEXT_FIELDS, *wanted}
    if not any(name in first_line for name in known):
        return False
    shape = find_shape(head, known, "\t")
    return shape.named and shape.header_line == 1 and shape.width > 1 and shape.regularity > 0.8


def read_table(source: Source, wanted: Sequence[str], *, separator: str) -> Iterator[Record | Rejected]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    shape = find_shape(source.text.peek(HEAD_BYTES), {*TEXT_FIELDS, *wanted}, separator)
    if shape.titles:
        warn(f"{place(source.path)}: line {shape.header_line} is taken as the header; the lines above are left out.")
    rows = _CsvRows(source, shape.separator, shape.header_line, shape.width)
    header: list[str] = []
    names: list[str] = []
    padded_width = 0
    for line, cells in rows:
        if isinstance(cells, str):
            if not header:
                raise GapsumError(f"{place(source.path, line)}: {cells}.")
            yield Rejected(source.path, line, cells)
        elif cells == header or not any(cell.strip(" \t\n\xa0\x1a") for cell in cells):
            continue  # Joined files repeat their header.
        elif not header:
            header, names = cells, header_names(cells, place(source.path, line))
        else:
            # Empty cells past the last column are harmless only as a habit: in one row they betray a shift.
            padded_width = padded_width or len(cells)
            if len(cells) == len(names) or (len(names) < len(cells) == padded_width and not any(cells[len(names) :])):
                fields = dict(zip(names, cells, strict=False))
                fields.pop("", None)
                yield Record(fields, source.path, line)
            else:
                yield Rejected(
                    source.path,
                    line,
                    f"the header has {len(names)} cells and this row {len(cells)}; "
                    f"a cell that holds {shape.separator!r} or a line break must be in quotes",
                )


class _CsvRows:
    """Yields each row's first line, with its cells or the reason why it has none."""

    def __init__(self, source: Source, separator: str, first_line: int, width: int) -> None:
        self._source, self._separator, self._width, self._line = source, separator, width, first_line
        self._stream = Chunks(with_line_feeds(source.text, lone_returns=True)).buffered()
        self._taken: list[bytes] = []  # The lines of the current row.
        self._returned: deque[bytes] = deque()  # Lines that a stray quote swallowed, to be read again.
        self._size = 0
        self._decoded = True
        for _ in range(first_line - 1):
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
        return text or line.decode("latin-1")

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
