"""Formats results for standard output, as JSON, JSON Lines or a table."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from gapsum.runtime.credentials import redact_values


def print_json(value: Any) -> None:
    """Print a value as indented JSON, without the credentials of its URLs."""
    print(json.dumps(redact_values(value), indent=2), flush=True)


def json_line(row: Any) -> bytes:
    """Return a row as one line of JSON Lines, in UTF-8."""
    import orjson

    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def print_json_lines(rows: Iterable[Any], *, flush: bool = False) -> None:
    """Print rows as JSON Lines, in UTF-8 whatever the locale. With `flush`, the reader gets each row at once."""
    binary_stdout = getattr(sys.stdout, "buffer", None)  # A notebook's standard output takes only text.
    for row in rows:
        if binary_stdout:
            binary_stdout.write(json_line(row))
        else:
            sys.stdout.write(json_line(row).decode())
        if flush:
            sys.stdout.flush()


def format_table(
    rows: Iterable[Sequence[object]], *, right_from: int | None = None, right_until: int | None = None, gap: int = 2
) -> str:
    """Return the rows as text in aligned columns, `gap` spaces apart. Cells are never cut or wrapped.

    The columns in the slice `right_from:right_until` are aligned to the right.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, gap, 0, 0))
    for row in rows:
        table.add_row(*(Text(redact_values(str(cell))) for cell in row))
    if right_from is not None:
        for column in table.columns[right_from:right_until]:
            column.justify = "right"
    text = io.StringIO()
    Console(file=text, width=1_000_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
