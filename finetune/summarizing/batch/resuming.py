"""Compares the rows that a job has stored with its input, to find what is left to do.

The stored rows must all be in the input, in their order. The input may have further records anywhere among them,
such as one that was rejected and has been mended.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import IO

import orjson

from finetune.data.rows import PROBLEM_FIELD
from finetune.summarizing.backends.base import ASK_AGAIN
from finetune.summarizing.batch.output import SummariesFile
from finetune.summarizing.batch.rows import Row
from gapsum.runtime.credentials import has_credentials, redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import json_line

# Where a record lies does not make it another one, and the prediction of an input's row is empty.
_NOT_COMPARED = ("file", "line", "prediction")


class Alignment:
    """Matches each stored row to its record of the input.

    The constructor reads the input up to the last stored row, and changes nothing but `scratch`.
    The file's first `unchanged` rows stay as they are. `scratch` gets the rows that must follow them, in which a
    record without a summary has a placeholder.
    """

    def __init__(
        self,
        output: SummariesFile,
        rows: Iterator[Row],
        scratch: IO[bytes],
        *,
        needs_retry: Callable[[Row], bool],
        has_id_field: bool,
    ) -> None:
        self._output, self._scratch, self._has_id_field = output, scratch, has_id_field
        self.unchanged = self.rows_read = self.placeholders = 0
        # Whether a stored row must go, move or get another id or line.
        self.needs_rewriting = False
        for position, stored in output.numbered_rows():
            if needs_retry(stored):
                self.needs_rewriting = True
                continue
            file = stored.get("file") or ""
            if has_credentials(file):  # An id may hold the URL of the row's file.
                stored["id"] = stored["id"].replace(file, redacted(file))
            row = self._read_up_to(stored, position, rows)
            has_moved = position != self.rows_read or any(row[key] != stored.get(key) for key in ("id", "line"))
            self.needs_rewriting |= has_moved
            if position < output.rows and not self.needs_rewriting:
                self.unchanged += 1
            else:
                scratch.write(json_line(stored | {key: row[key] for key in ("id", "file", "line")}))
            self.rows_read += 1

    def later_lines(self) -> Iterator[bytes]:
        """Yield the lines that follow the unchanged rows."""
        self._scratch.seek(0)
        return iter(self._scratch)

    def gaps(self) -> Iterator[tuple[int, Row]]:
        """Yield the input's rows that have a placeholder, each with its number in the file."""
        for number, row in enumerate(map(orjson.loads, self.later_lines()), self.unchanged):
            if row.pop(ASK_AGAIN, False):
                del row[PROBLEM_FIELD]
                yield number, row

    def _read_up_to(self, stored: Row, position: int, rows: Iterator[Row]) -> Row:
        """Return the input's row that `stored` was made from, and write placeholders for the rows before it."""
        first = next(rows, None)
        for row in itertools.chain([first] if first else [], rows):
            if not self._differences(row, stored):
                return row
            self._scratch.write(json_line(row | {PROBLEM_FIELD: "it has not been summarized yet", ASK_AGAIN: True}))
            self.rows_read += 1
            self.placeholders += 1
        if first is None:
            instead = "ends before it"
        elif "document" in (changed := self._differences(first, stored)):
            instead = f"has another there ({first['file']}, id {first['id']})"
        else:
            instead = f"has another '{changed[0]}' for it ({first['file']}, id {first['id']})"
        raise GapsumError(
            f"{self._output.path} was made from other input: its row {position + 1:,} has the id {stored.get('id')}, "
            f"and the input {instead}. Give the same input to continue it, or choose another --out."
        )

    def _differences(self, row: Row, stored: Row) -> list[str]:
        """Return the keys in which a stored row differs from a record: id, document, reference or a kept column."""
        keys = [key for key in dict.fromkeys([*row, "reference"]) if key not in _NOT_COMPARED]
        # A record without an id gets its number, which changes when a bad line before it is removed.
        if not self._has_id_field and row["id"].isdigit() and str(stored.get("id")).isdigit():
            keys.remove("id")
        return [key for key in keys if row.get(key) != stored.get(key)]
