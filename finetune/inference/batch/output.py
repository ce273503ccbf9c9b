"""The file of `summarize --out`. Its whole lines are the record of what is done, so a kill needs no mending.

Rows that are done before their turn wait in parts, named by the numbers of their rows. An object store cannot append,
so there all wait until the end.
"""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from gapsum.io import formats, storage
from gapsum.io.folder import FILE_JOB_RECORD, folder_of_file_job, require_same
from gapsum.io.mirror import Mirror
from gapsum.records import open_stored
from gapsum.runtime.errors import GapsumError

_PART = re.compile(r"(\d+)-(\d+)\.jsonl")


def job_record(out: str) -> dict[str, Any] | None:
    path = storage.join(folder_of_file_job(out), FILE_JOB_RECORD)
    return formats.SUMMARIES_JOB.read(path) if storage.exists(path) else None


class Output:
    """Making one compares the file with the job, and changes nothing. All else is for the owner of `folder`."""

    def __init__(self, path: str, settings: Mapping[str, Any]) -> None:
        self.path, self.folder = storage.absolute(path), folder_of_file_job(path)
        self._parts = storage.join(self.folder, "parts")
        # Of earlier starts: by a part's first row, the one after its last.
        self.earlier = {int(it[1]): int(it[2]) for it in map(_PART.fullmatch, storage.list_names(self._parts)) if it}
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise GapsumError(f"{path} is not a plain file, and could not be continued. Choose another --out.")
        has_rows, stored = storage.exists(self.path) and storage.size(self.path) > 0, job_record(path)
        if has_rows and not stored:
            raise GapsumError(f"{path} exists, and is not known as this command's output. Choose another --out.")
        self.record: dict[str, Any] = formats.SUMMARIES_JOB.header | {"settings": settings, "rows": 0, "seconds": 0.0}
        if stored and (has_rows or self.earlier):
            require_same(path, stored["settings"], settings)
            self.record = stored
        self.rows, self._waiting, self._lock = 0, dict[int, int](), threading.Lock()
        self._is_closed = False

    def begin(self) -> None:
        """Drops a line that was cut off, and the parts that the file holds already."""
        self.note()
        size = 0
        for line in self._lines(self.path):
            self.rows, size = self.rows + 1, size + len(line)
        if not storage.is_remote(self.path):
            with storage.writing_errors(self.path), open(self.path, "ab") as file:
                file.truncate(size)
        for first, end in [(first, end) for first, end in self.earlier.items() if first < self.rows]:
            rest = list(self._lines(self._part(first, end)))[self.rows - first :]
            if rest:  # The kill came while it was being appended.
                storage.write_bytes(self._part(self.rows, end), b"".join(rest))
                self.earlier[self.rows] = end
            storage.remove(self._part(first, self.earlier.pop(first)))

    def note(self, **values: Any) -> None:
        self.record |= values
        storage.write_json(storage.join(self.folder, FILE_JOB_RECORD), self.record)

    def stored_rows(self, first: int | None = None) -> Iterator[Any]:
        """Of the file, or of the earlier part that begins there."""
        path = self.path if first is None else self._part(first, self.earlier[first])
        for number, line in enumerate(self._lines(path), 1):
            try:
                yield dict(orjson.loads(line))
            except (ValueError, TypeError) as error:
                raise GapsumError(f"{path}, line {number} is damaged. Remove it and all lines after it.") from error

    def add(self, first: int, end: int, lines: bytes, seconds: float) -> None:
        """Rows in any order, from any thread."""
        with self._lock:
            if self._is_closed:
                return
            if first == self.rows and not storage.is_remote(self.path):
                self._append(lines, end)
            else:
                storage.write_bytes(self._part(first, end), lines)
                self._waiting[first] = end
            self._append_waiting()
            self.note(rows=self.record["rows"] + end - first, seconds=self.record["seconds"] + seconds)

    def adopt(self, first: int) -> None:
        """An earlier part has been found to fit the input."""
        with self._lock:
            self._waiting[first] = self.earlier.pop(first)
            self._append_waiting()

    def close(self) -> None:
        """A thread may outlive the job, and by then another may own the file."""
        with self._lock:
            self._is_closed = True

    def finish(self) -> None:
        if self._waiting or not storage.exists(self.path):
            with storage.writing(self.path) as file:
                file.writelines(self._lines(self.path))
                while end := self._waiting.pop(self.rows, None):
                    file.writelines(self._lines(self._part(self.rows, end)))
                    self.rows = end
        storage.remove(self._parts)

    def _append_waiting(self) -> None:
        while not storage.is_remote(self.path) and (end := self._waiting.pop(self.rows, None)):
            self._append(storage.read_bytes(part := self._part(self.rows, end)), end)
            storage.remove(part)

    def _append(self, lines: bytes, end: int) -> None:
        (file := Mirror(self.path)).append(lines)
        file.flush()
        self.rows = end

    def _part(self, first: int, end: int) -> str:
        return storage.join(self._parts, f"{first}-{end}.jsonl")

    @staticmethod
    def _lines(path: str) -> Iterator[bytes]:
        if storage.exists(path):
            with open_stored(path) as file:
                yield from (line for line in file if line.endswith(b"\n"))
