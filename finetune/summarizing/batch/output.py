"""The file of `summarize --out`. Its whole lines are the record of what is done, so a kill needs no mending.

Rows that are done before their turn wait in parts, named by the numbers of their rows. An object store cannot append,
so there all wait until the end. Rows that replace placeholders wait in a folder of their own, until the file is
written anew with them.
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
from gapsum.io.folder import FILE_JOB_RECORD, folder_of_file_job, require_same
from gapsum.io.mirror import Mirror
from gapsum.records import open_stored
from gapsum.runtime.errors import GapsumError

_PART = re.compile(r"(\d+)-(\d+)\.jsonl")


def job_record(out: str) -> dict[str, Any] | None:
    path = storage.join(folder_of_file_job(out), FILE_JOB_RECORD)
    return formats.SUMMARIES_JOB.read(path) if storage.exists(path) else None


def _span_file(folder: str, first: int, end: int) -> str:
    return storage.join(folder, f"{first}-{end}.jsonl")


def _spans_in(folder: str) -> dict[int, int]:
    """For each file of rows in the folder: by the number of its first row, the number after its last."""
    return {int(name[1]): int(name[2]) for name in map(_PART.fullmatch, storage.list_names(folder)) if name}


class Output:
    """Making one compares the file with the job, and changes nothing. All else is for the owner of `folder`."""

    def __init__(self, path: str, settings: Mapping[str, Any]) -> None:
        self.path, self.folder = storage.absolute(path), folder_of_file_job(path)
        self._parts, self._replacements = (storage.join(self.folder, name) for name in ("parts", "replacements"))
        # The parts of earlier starts.
        self._earlier = _spans_in(self._parts)
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise GapsumError(f"{path} is not a plain file, and could not be continued. Choose another --out.")
        has_rows, stored = storage.exists(self.path) and storage.size(self.path) > 0, job_record(path)
        if has_rows and not stored:
            raise GapsumError(f"{path} exists, and is not known as this command's output. Choose another --out.")
        self.record: dict[str, Any] = formats.SUMMARIES_JOB.header | {"settings": settings, "rows": 0, "seconds": 0.0}
        # A job that has stored no row may begin anew with other settings.
        self.is_continued = bool(has_rows or (stored and self._earlier))
        self.stored_settings: dict[str, Any] = stored["settings"] if stored else {}
        if stored and self.is_continued:
            require_same(path, stored["settings"], settings)
            self.record = stored
        self.rows, self._waiting, self._lock = 0, dict[int, int](), threading.Lock()
        self._is_closed = False

    def begin(self) -> None:
        """Drops a line that was cut off, and the parts that the file holds already."""
        self._apply_replacements()
        size = 0
        for line in self._lines(self.path):
            self.rows, size = self.rows + 1, size + len(line)
        if not storage.is_remote(self.path):
            with storage.writing_errors(self.path), open(self.path, "ab") as file:
                file.truncate(size)
        for first, end in [(first, end) for first, end in self._earlier.items() if first < self.rows]:
            rest = list(self._lines(self._part(first, end)))[self.rows - first :]
            if rest:  # The kill came while it was being appended.
                storage.write_bytes(self._part(self.rows, end), b"".join(rest))
                self._earlier[self.rows] = end
            storage.remove(self._part(first, self._earlier.pop(first)))

    def note(self, **values: Any) -> None:
        self.record |= values
        storage.write_json(storage.join(self.folder, FILE_JOB_RECORD), self.record)

    def stored_rows(self) -> Iterator[Any]:
        """The rows of the file."""
        return self._rows_in(self.path)

    def numbered_rows(self) -> Iterator[tuple[int, Any]]:
        """The rows of the file and of earlier starts' parts, in order, each with its number."""
        yield from enumerate(self.stored_rows())
        for first, end in sorted(self._earlier.items()):
            yield from enumerate(self._rows_in(self._part(first, end)), first)

    def _rows_in(self, path: str) -> Iterator[Any]:
        for number, line in enumerate(self._lines(path), 1):
            try:
                yield dict(orjson.loads(line))
            except (ValueError, TypeError) as error:
                raise GapsumError(f"{path}, line {number} is damaged. Remove it and all lines after it.") from error

    def add(self, first: int, end: int, lines: bytes, seconds: float) -> None:
        """Rows in any order, from any thread. Those that the file has already replace its own."""
        with self._lock:
            if self._is_closed:
                return
            if first < self.rows:
                storage.write_bytes(_span_file(self._replacements, first, end), lines)
            elif first == self.rows and not storage.is_remote(self.path):
                self._append(lines, end)
            else:
                storage.write_bytes(self._part(first, end), lines)
                self._waiting[first] = end
            self._append_waiting()
            self.note(rows=self.record["rows"] + end - first, seconds=self.record["seconds"] + seconds)

    def adopt_parts(self) -> None:
        """The earlier parts have been found to fit the input."""
        self._waiting, self._earlier = self._earlier, {}
        self._append_waiting()

    def rewrite(self, unchanged: int, later_lines: Iterable[bytes]) -> None:
        """Replaces all that is stored but the file's first `unchanged` rows."""
        self.rows = self._write_anew(itertools.chain(itertools.islice(self._lines(self.path), unchanged), later_lines))
        storage.remove(self._parts)
        self._earlier = {}

    def close(self) -> None:
        """A thread may outlive the job, and by then another may own the file."""
        with self._lock:
            self._is_closed = True

    def finish(self) -> None:
        self._apply_replacements()
        if self._waiting or not storage.exists(self.path):
            with storage.writing(self.path) as file:
                file.writelines(self._lines(self.path))
                while end := self._waiting.pop(self.rows, None):
                    file.writelines(self._lines(self._part(self.rows, end)))
                    self.rows = end
        storage.remove(self._parts)

    def _apply_replacements(self) -> None:
        spans = _spans_in(self._replacements)

        def lines() -> Iterator[bytes]:
            replacing: Iterator[bytes] = iter(())
            for number, line in enumerate(self._lines(self.path)):
                if number in spans:
                    replacing = self._lines(_span_file(self._replacements, number, spans[number]))
                yield next(replacing, line)

        if spans and self.is_continued:
            self._write_anew(lines())
        storage.remove(self._replacements)

    def _write_anew(self, lines: Iterable[bytes]) -> int:
        """Returns the number of lines. A link stays a link, and a private file stays private."""
        is_on_disk, count = os.path.exists(self.path), 0
        with storage.writing(os.path.realpath(self.path) if is_on_disk else self.path) as file:
            if is_on_disk:
                shutil.copymode(self.path, file.name)
            for line in lines:
                file.write(line)
                count += 1
        return count

    def _append_waiting(self) -> None:
        while not storage.is_remote(self.path) and (end := self._waiting.pop(self.rows, None)):
            self._append(storage.read_bytes(part := self._part(self.rows, end)), end)
            storage.remove(part)

    def _append(self, lines: bytes, end: int) -> None:
        (file := Mirror(self.path)).append(lines)
        file.flush()
        self.rows = end

    def _part(self, first: int, end: int) -> str:
        return _span_file(self._parts, first, end)

    @staticmethod
    def _lines(path: str) -> Iterator[bytes]:
        if storage.exists(path):
            with open_stored(path) as file:
                yield from (line for line in file if line.endswith(b"\n"))
