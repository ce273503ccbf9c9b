"""Compares the rows that a job has stored with its input, to find what is left to do.

The stored rows must all be in the input, in their order. The input may have further records anywhere among them,
such as one that was rejected and has been mended.
"""

from collections.abc import Callable, Iterator
from typing import IO

import orjson

from finetune.summarizing.backends.base import ASK_AGAIN
from finetune.summarizing.batch.output import SummariesFile
from finetune.summarizing.batch.rows import Row
from gapsum.labelled.rows import PROBLEM_FIELD
from gapsum.runtime.credentials import has_credentials, redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import json_line

# A record that has moved is still the same record, and an input's row has no prediction yet.
_KEYS_NOT_COMPARED = ("file", "line", "prediction")
_PLACEHOLDER_FIELDS = {PROBLEM_FIELD: "it has not been summarized yet", ASK_AGAIN: True}


class ResumePlan:
    """Matches each stored row to its record of the input, and works out how the output file must change.

    The constructor reads `input_rows` up to the last stored row, and writes to nothing but `scratch`. That file gets
    the rows that must follow the unchanged ones, with a placeholder for each record that has no summary.
    """

    def __init__(
        self,
        output: SummariesFile,
        input_rows: Iterator[Row],
        scratch: IO[bytes],
        *,
        needs_retry: Callable[[Row], bool],
        has_id_field: bool,
    ) -> None:
        self._output = output
        self._input_rows = input_rows
        self._scratch = scratch
        self._has_id_field = has_id_field
        # The number of rows at the start of the file that stay as they are.
        self.unchanged_rows = 0
        # The number of input rows that have been read, and of those among them that need a summary.
        self.rows_read = 0
        self.placeholders = 0
        # Whether a stored row must be dropped, must move, or must get another id or line.
        self.needs_rewriting = False

        for position, stored in output.numbered_rows():
            if needs_retry(stored):
                self.needs_rewriting = True
            else:
                self._keep_stored_row(position, stored)

    def later_lines(self) -> Iterator[bytes]:
        """Return the lines that follow the unchanged rows."""
        self._scratch.seek(0)
        return iter(self._scratch)

    def placeholder_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield the input's rows that have a placeholder, each with its number in the file."""
        for number, line in enumerate(self.later_lines(), self.unchanged_rows):
            row = orjson.loads(line)
            if row.pop(ASK_AGAIN, False):
                del row[PROBLEM_FIELD]
                yield number, row

    def _keep_stored_row(self, position: int, stored: Row) -> None:
        """Find a stored row's record in the input, and leave the row as it is or write it to the scratch file."""
        stored_file = stored.get("file") or ""
        if has_credentials(stored_file):  # An id may hold the URL of the row's file.
            stored["id"] = stored["id"].replace(stored_file, redact(stored_file))
        row = self._read_up_to(stored, position)
        if position != self.rows_read or row["id"] != stored.get("id") or row["line"] != stored.get("line"):
            self.needs_rewriting = True
        is_in_file = position < self._output.rows  # Later rows are still in parts.
        if is_in_file and not self.needs_rewriting:
            self.unchanged_rows += 1
        else:
            self._scratch.write(json_line(stored | {"id": row["id"], "file": row["file"], "line": row["line"]}))
        self.rows_read += 1

    def _read_up_to(self, stored: Row, position: int) -> Row:
        """Return the input's row that `stored` was made from, and write placeholders for the rows before it."""
        first_mismatch = None
        for row in self._input_rows:
            if not self._differing_keys(row, stored):
                return row
            if first_mismatch is None:
                first_mismatch = row
            self._scratch.write(json_line(row | _PLACEHOLDER_FIELDS))
            self.rows_read += 1
            self.placeholders += 1
        raise GapsumError(
            f"{self._output.path} was made from other input: its row {position + 1:,} has the id {stored.get('id')}, "
            f"and the input {self._describe_mismatch(first_mismatch, stored)}. "
            "Give the same input to continue it, or choose another --out."
        )

    def _describe_mismatch(self, row: Row | None, stored: Row) -> str:
        """Return the words after "the input", given the row that it has in place of a stored one."""
        if row is None:
            return "ends before it"
        keys = self._differing_keys(row, stored)
        location = f"({row['file']}, id {row['id']})"
        if "document" in keys:
            return f"has another there {location}"
        return f"has another '{keys[0]}' for it {location}"

    def _differing_keys(self, row: Row, stored: Row) -> list[str]:
        """Return the keys in which a stored row differs from a record: id, document, reference or a kept column."""
        keys = [key for key in row if key not in _KEYS_NOT_COMPARED]
        if "reference" not in row:  # The stored row may have one that the input has lost.
            keys.append("reference")
        # A record without an id gets its number, which changes when a bad line before it is removed.
        if not self._has_id_field and row["id"].isdigit() and str(stored.get("id")).isdigit():
            keys.remove("id")
        return [key for key in keys if row.get(key) != stored.get(key)]
