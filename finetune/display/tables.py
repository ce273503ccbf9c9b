"""Renders tables of text for the terminal, as Markdown, as HTML and as CSV."""

import csv
import html
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gapsum.runtime.output import format_table

# A space as wide as a digit, which a browser does not collapse.
_FIGURE_SPACE = "\u2007"


@dataclass
class Table:
    """A header and rows of plain text. Each way of rendering it escapes the text as its format needs."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The numbers of the columns that are aligned to the right, counted from 0.
    right_aligned: range = range(0)

    def transposed(self) -> "Table":
        """Return the table with rows and columns swapped, and all but its first column aligned to the right."""
        header, *rows = zip(self.header, *self.rows, strict=True)
        return Table(header, rows, range(1, len(header)))

    def as_text(self, gap: int = 2) -> str:
        """Return the table for the terminal, with `gap` spaces between the columns."""
        lines = [[without_control_characters(cell) for cell in row] for row in (self.header, *self.rows)]
        text = format_table(lines, right_from=self.right_aligned.start, right_until=self.right_aligned.stop, gap=gap)
        return text + "\n"

    def as_markdown(self) -> str:
        """Return the table as GitHub's Markdown."""
        rule = ["---:" if column in self.right_aligned else "---" for column in range(len(self.header))]
        header, *rows = ([escape_markdown(cell) for cell in row] for row in (self.header, *self.rows))
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))

    def as_html(self) -> str:
        """Return the table as a `<table>` element."""
        rows = [self._html_row("th", self.header), *(self._html_row("td", row) for row in self.rows)]
        return "\n".join(["<table>", *rows, "</table>"])

    def _html_row(self, tag: str, cells: Sequence[str]) -> str:
        elements = []
        for column, text in enumerate(cells):
            if text.startswith(" "):  # The padding lines up the decimal points.
                text = _FIGURE_SPACE + text[1:]
            attributes = ' class="number"' if column in self.right_aligned else ""
            elements.append(f"<{tag}{attributes}>{html.escape(text)}</{tag}>")
        return f"<tr>{''.join(elements)}</tr>"


def without_control_characters(text: str) -> str:
    """Return the text with spaces for its control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def escape_markdown(text: str) -> str:
    """Return the text on one line, with a backslash before each character that Markdown would interpret."""
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return the rows as CSV that is safe to open in a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow([_escape_formula(value) for value in row])
    return text.getvalue()


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value):
        return f"'{value}"
    return value
