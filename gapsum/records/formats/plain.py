"""Plain text. A small file is one document; a large one has a document in each paragraph or each line."""

import re
from collections.abc import Iterator, Sequence

from gapsum.records.source import NOT_UTF8, Source
from gapsum.records.types import Record, Rejected, place
from gapsum.runtime.progress import say

_ONE_DOCUMENT_BYTES = 1_000_000
_FEWEST_GAPS = 10  # Fewer blank lines in the first megabyte are strays, and do not separate documents.
_GAP = re.compile(rb"\n\s*\n(?=\s*\S)")
_LONG_LINE = "the line is over 10 MB; break it into shorter ones, for example with `fold -s -w 100000`"


def decoded_lines(source: Source) -> Iterator[str | Rejected]:
    """One item for every line, blank ones included: its text without the line end, or why it has none."""
    for number, line in enumerate(source.raw_lines(), 1):
        if line is None:
            yield Rejected(source.path, number, _LONG_LINE)
        elif (text := source.decode(line)) is None:
            yield Rejected(source.path, number, NOT_UTF8)
        else:
            yield text.removesuffix("\n")


def read_plain(source: Source, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    head = source.text.peek(_ONE_DOCUMENT_BYTES + 1)
    whole = len(head) <= _ONE_DOCUMENT_BYTES
    by_line = not whole and len(_GAP.findall(head)) < _FEWEST_GAPS
    if not whole:
        rule = "each line is a document" if by_line else "blank lines separate its documents"
        say(f"{place(source.path)} is plain text of over 1 MB: {rule}.")
    lines: list[str | Rejected] = []
    first = size = 0
    for number, line in enumerate(decoded_lines(source), 1):
        blank = isinstance(line, str) and not line.strip()
        if lines or not blank:
            first = first if lines else number
            lines.append(line)
            size += len(line) + 1 if isinstance(line, str) else _ONE_DOCUMENT_BYTES // 100
        if lines and not whole and (by_line or blank or size > _ONE_DOCUMENT_BYTES):
            yield _document(lines, source.path, first)
            lines, size = [], 0
    if lines:
        yield _document(lines, source.path, first)


def _document(lines: list[str | Rejected], path: str, first: int) -> Record | Rejected:
    texts = []
    for line in lines:
        if isinstance(line, Rejected):
            return line
        texts.append(line.rstrip())
    return Record({"text": "\n".join(texts).rstrip("\x1a").strip()}, path, first)
