"""Results on standard output: JSON, JSON Lines and tables."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from gapsum.runtime.credentials import redacted_values


def print_json(value: Any) -> None:
    print(json.dumps(redacted_values(value), indent=2), flush=True)


def json_line(row: Any) -> bytes:
    """One line of JSON Lines, in UTF-8."""
    import orjson

    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def print_json_lines(rows: Iterable[Any], *, flush: bool = False) -> None:
    """In UTF-8 whatever the locale. With `flush`, the reader has each row at once."""
    binary = getattr(sys.stdout, "buffer", None)  # A notebook's has none.
    for row in rows:
        if binary:
            binary.write(json_line(row))
        else:
            sys.stdout.write(json_line(row).decode())
        if flush:
            sys.stdout.flush()


def table_text(
    rows: Iterable[Sequence[object]], *, right_from: int | None = None, right_until: int | None = None, gap: int = 2
) -> str:
    """Aligned columns, `right_from:right_until` to the right. Cells are plain text, and are never cut or wrapped."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, gap, 0, 0))
    for row in rows:
        table.add_row(*(Text(redacted_values(str(cell))) for cell in row))
    for column in table.columns[right_from:right_until] if right_from is not None else ():
        column.justify = "right"
    text = io.StringIO()
    Console(file=text, width=1_000_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
