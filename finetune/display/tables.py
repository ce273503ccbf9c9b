"""Tables for the terminal, for Markdown and for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gapsum.runtime.output import table_text


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold numbers, which are aligned to the right.
    numbers: range = range(0)

    def as_text(self) -> str:
        lines = [list(map(printable, row)) for row in (self.header, *self.rows)]
        return table_text(lines, right_from=self.numbers.start, right_until=self.numbers.stop) + "\n"

    def as_markdown(self) -> str:
        rule = ["---:" if column in self.numbers else "---" for column in range(len(self.header))]
        lines = [self.header, rule, *([markdown_text(text) for text in row] for row in self.rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def printable(text: str) -> str:
    """A terminal would obey control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(value) if isinstance(value, str) else value for value in row] for row in rows)
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if re.match(r"[\t\r]|\s*[=+\-@]", text) else text
