"""Writes the file of `summarize --out`. Its whole lines are the record of what is done, so a kill needs no repair.

Rows that are done before their turn wait in part files. An object store cannot append, so there all rows wait until
the end. Rows that replace placeholders wait in part files of their own, until the file is rewritten with them.
"""

import itertools
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import orjson

from gapsum.io import formats, storage
from gapsum.io.folder import FILE_JOB_RECORD, file_job_folder, require_same_settings
from gapsum.io.mirror import Mirror
from gapsum.io.parts import PartStore
from gapsum.records import open_stored
from gapsum.runtime.errors import GapsumError

_PART_NAME = re.compile(r"(\d+)-(\d+)")


def read_job_record(out: str) -> dict[str, Any] | None:
    """Return the record of the job that wrote the file `out`, or None if there is none."""
    path = storage.join(file_job_folder(out), FILE_JOB_RECORD)
    return formats.SUMMARIES_JOB.read(path) if storage.exists(path) else None


class SummariesFile:
    """Collects summarized rows in any order, and keeps them in the file in the order of the input.

    The constructor compares the file with the job's settings, and changes nothing. Only the owner of `folder` may call
    the methods that write.
    """

    def __init__(self, path: str, settings: Mapping[str, Any]) -> None:
        self.path = storage.absolute(path)
        self.folder = file_job_folder(path)
        self._parts = PartStore(storage.join(self.folder, "parts"), ".jsonl")
        self._replacements = PartStore(storage.join(self.folder, "replacements"), ".jsonl")
        # Both map the number of a part's first row to the number after its last. The parts that an interrupted job left
        # are unchecked until they have been compared with the input.
        self._unchecked_parts = _row_ranges(self._parts)
        self._waiting_parts: dict[int, int] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        # The number of rows in the file, once `begin` has counted them.
        self.rows = 0

        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise GapsumError(f"{path} is not a plain file, and could not be continued. Choose another --out.")
        has_rows = storage.exists(self.path) and storage.size(self.path) > 0
        stored = read_job_record(path)
        if has_rows and not stored:
            raise GapsumError(f"{path} exists, and is not known as this command's output. Choose another --out.")
        # A job that has stored no row may begin anew with other settings.
        self.is_continued = bool(stored) and (has_rows or bool(self._unchecked_parts))
        self.stored_settings: dict[str, Any] = stored["settings"] if stored else {}
        self.record: dict[str, Any] = formats.SUMMARIES_JOB.header | {"settings": settings, "rows": 0, "seconds": 0.0}
        if stored and self.is_continued:
            require_same_settings(path, stored["settings"], settings)
            self.record = stored

    def begin(self) -> None:
        """Count the file's rows. Drop a last line that was cut off, and the parts that the file holds already."""
        self._apply_replacements()
        size = 0
        for line in _whole_lines(self.path):
            self.rows += 1
            size += len(line)
        if not storage.is_remote(self.path):
            with storage.writing_errors(self.path), open(self.path, "ab") as file:
                file.truncate(size)
        for first, end in list(self._unchecked_parts.items()):
            if first < self.rows:
                self._drop_appended_rows(first, end)

    def _drop_appended_rows(self, first: int, end: int) -> None:
        """Remove a part that was appended to the file. If a kill cut that short, keep the rest as a new part."""
        name = _part_name(first, end)
        rest = list(_whole_lines(self._parts.path(name)))[self.rows - first :]
        if rest:
            self._parts.write_bytes(_part_name(self.rows, end), b"".join(rest))
            self._unchecked_parts[self.rows] = end
        self._parts.remove(name)
        del self._unchecked_parts[first]

    def update_record(self, **values: Any) -> None:
        """Update these keys of the job's record, and store it."""
        self.record |= values
        storage.write_json(storage.join(self.folder, FILE_JOB_RECORD), self.record)

    def stored_rows(self) -> Iterator[Any]:
        """Yield the rows of the file."""
        return _parse_rows(self.path)

    def numbered_rows(self) -> Iterator[tuple[int, Any]]:
        """Yield the rows of the file and of the unchecked parts, in order, each with its number."""
        yield from enumerate(self.stored_rows())
        for first, end in sorted(self._unchecked_parts.items()):
            yield from enumerate(_parse_rows(self._parts.path(_part_name(first, end))), first)

    def adopt_parts(self) -> None:
        """Accept the unchecked parts, which the caller has found to match the input."""
        self._waiting_parts = self._unchecked_parts
        self._unchecked_parts = {}
        self._append_waiting_parts()

    def rewrite(self, unchanged_rows: int, later_lines: Iterable[bytes]) -> None:
        """Keep the file's first `unchanged_rows`, and replace all other stored rows by `later_lines`."""
        kept_lines = itertools.islice(_whole_lines(self.path), unchanged_rows)
        self.rows = self._replace_file(itertools.chain(kept_lines, later_lines))
        self._parts.remove_folder()
        self._unchecked_parts = {}

    def add(self, first: int, end: int, lines: bytes, seconds: float) -> None:
        """Store the rows from `first` up to `end`, from any thread. Rows that the file has already are replaced."""
        with self._lock:
            if self._is_closed:
                return
            if first < self.rows:
                self._replacements.write_bytes(_part_name(first, end), lines)
            elif first == self.rows and not storage.is_remote(self.path):
                self._append(lines, end)
            else:
                self._parts.write_bytes(_part_name(first, end), lines)
                self._waiting_parts[first] = end
            self._append_waiting_parts()
            self.update_record(rows=self.record["rows"] + end - first, seconds=self.record["seconds"] + seconds)

    def close(self) -> None:
        """Make `add` ignore further rows. A thread may outlive the job, and by then another job may own the file."""
        with self._lock:
            self._is_closed = True

    def finish(self) -> None:
        """Move all rows that still wait into the file."""
        self._apply_replacements()
        if self._waiting_parts or not storage.exists(self.path):
            with storage.writing(self.path) as file:
                file.writelines(_whole_lines(self.path))
                while self.rows in self._waiting_parts:
                    end = self._waiting_parts.pop(self.rows)
                    file.writelines(_whole_lines(self._parts.path(_part_name(self.rows, end))))
                    self.rows = end
        self._parts.remove_folder()

    def _apply_replacements(self) -> None:
        """Write the file anew with the rows that replace its placeholders."""
        ranges = _row_ranges(self._replacements)
        if ranges and self.is_continued:
            self._replace_file(self._lines_with_replacements(ranges))
        self._replacements.remove_folder()

    def _lines_with_replacements(self, ranges: Mapping[int, int]) -> Iterator[bytes]:
        """Yield the file's lines, with those in `ranges` taken from the replacements."""
        replacements: Iterator[bytes] = iter(())
        for number, line in enumerate(_whole_lines(self.path)):
            if number in ranges:
                replacements = _whole_lines(self._replacements.path(_part_name(number, ranges[number])))
            yield next(replacements, line)

    def _replace_file(self, lines: Iterable[bytes]) -> int:
        """Write the file anew, and return its number of lines. A link stays a link, and a private file private."""
        is_on_disk = os.path.exists(self.path)
        count = 0
        target = os.path.realpath(self.path) if is_on_disk else self.path
        with storage.writing(target) as file:
            if is_on_disk:
                shutil.copymode(self.path, file.name)
            for line in lines:
                file.write(line)
                count += 1
        return count

    def _append_waiting_parts(self) -> None:
        """Append the parts whose turn has come, if the file is on a disk."""
        if storage.is_remote(self.path):
            return
        while self.rows in self._waiting_parts:
            end = self._waiting_parts.pop(self.rows)
            name = _part_name(self.rows, end)
            self._append(self._parts.read_bytes(name), end)
            self._parts.remove(name)

    def _append(self, lines: bytes, end: int) -> None:
        """Append lines to the file, which then has `end` rows."""
        file = Mirror(self.path)
        file.append(lines)
        file.flush()
        self.rows = end


def _part_name(first: int, end: int) -> str:
    return f"{first}-{end}"


def _row_ranges(store: PartStore) -> dict[int, int]:
    """Map the number of each part's first row to the number after its last."""
    matches = map(_PART_NAME.fullmatch, sorted(store.names()))
    return {int(match[1]): int(match[2]) for match in matches if match}


def _whole_lines(path: str) -> Iterator[bytes]:
    """Yield the lines that a kill has not cut off. A file that does not exist has none."""
    if storage.exists(path):
        with open_stored(path) as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _parse_rows(path: str) -> Iterator[Any]:
    """Yield the rows of a JSON Lines file, and raise for a whole line that is damaged."""
    for number, line in enumerate(_whole_lines(path), 1):
        try:
            yield dict(orjson.loads(line))
        except (ValueError, TypeError) as error:
            raise GapsumError(f"{path}, line {number} is damaged. Remove it and all lines after it.") from error
