"""`summarize --out`: it does the rows that the file lacks, after checking the others against the input."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import IO

from cluster.ray_data.job import REJECTED_FILE, warn_of_rejected
from finetune.inference.backends.base import Backend
from finetune.inference.batch.output import Output
from finetune.inference.batch.rows import Row
from finetune.inference.batch.settings import SummarizeSettings
from finetune.inference.batch.workers import BATCH_CHARACTERS, Batch, Done, work_through
from finetune.inference.summarizer import Doubts
from gapsum.commands.settings import deciding_values
from gapsum.io import formats, storage
from gapsum.io.folder import owned
from gapsum.records import Rejected
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.output import json_line
from gapsum.runtime.progress import Progress, say, warn
from gapsum.runtime.signals import handling_stop_signals

# `gapsum status` knows a finished folder by it.
_MANIFEST = "manifest.json"


class SummariesJob:
    """Making one raises if the job may not write to its file, and changes nothing."""

    def __init__(self, settings: SummarizeSettings, backend: Backend) -> None:
        self._settings, self._backend, self._rejected = settings, backend, 0
        self.output = self._checked_output()

    def _checked_output(self) -> Output:
        return Output(str(self._settings.out), deciding_values(self._settings) | self._backend.identity())

    def run(self, rows: Iterable[Row | Rejected]) -> None:
        try:
            with handling_stop_signals(_stop), owned(self.output.folder):
                self.output = self._checked_output()  # Another job may have owned the folder in between.
                self._write(rows)
        except _Stop:
            raise StoppedError("Stopped. The same command continues the work.") from None
        warn_of_rejected(self._rejected, self.output.folder)
        say(f"{self.output.rows:,} rows are in {self._settings.out}")

    def _write(self, rows: Iterable[Row | Rejected]) -> None:
        output, manifest = self.output, storage.join(self.output.folder, _MANIFEST)
        output.begin()
        with contextlib.closing(output), storage.writing(storage.join(output.folder, REJECTED_FILE)) as aside:
            missing = self._missing(self._accepted(rows, aside))
            if first := next(missing, None):
                storage.remove(manifest)
                self._summarize(itertools.chain([first], missing))
        output.finish()
        storage.write_json(manifest, formats.SUMMARIES_JOB.header | {"rows": output.rows, "rejected": self._rejected})

    def _accepted(self, rows: Iterable[Row | Rejected], aside: IO[bytes]) -> Iterator[Row]:
        for row in rows:
            if isinstance(row, Rejected):
                aside.write(json_line(formats.REJECTED.dump(row)))
                self._rejected += 1
            else:
                yield row

    def _missing(self, rows: Iterator[Row]) -> Iterator[tuple[int, Row]]:
        """Each with its number in the file."""
        output = self.output
        number = self._passed(rows, output.stored_rows(), 0)
        while True:
            while (first := number) in output.earlier:
                number = self._passed(rows, output.stored_rows(first), first)
                output.adopt(first)
            if (row := next(rows, None)) is None:
                return
            yield number, row
            number += 1

    def _passed(self, rows: Iterator[Row], stored: Iterable[Row], number: int) -> int:
        """Reads past the rows that are stored, and gives the number of the next."""
        for done in stored:
            row, number = next(rows, None), number + 1
            if row is None or any(row[key] != done.get(key) for key in ("id", "document")):
                now = "ends before it" if row is None else f"has another there ({row['file']}, id {row['id']})"
                raise GapsumError(
                    f"{self._settings.out} was made from other input: its row {number:,} has the id {done.get('id')}, "
                    f"and the input {now}. Give the same input to continue it, or choose another --out."
                )
        return number

    def _summarize(self, missing: Iterable[tuple[int, Row]]) -> None:
        settings, backend, output = self._settings, self._backend, self.output
        backend.introduce()
        if output.rows:
            say(f"Continuing after row {output.rows:,}")
        output.note(weight_bytes=backend.weight_bytes())
        doubts, lock, warned_of = Doubts(), threading.Lock(), {backend.fallback}
        with Progress("Summarizing", None, "documents", done=output.rows) as progress:

            def store(done: Done) -> None:
                output.add(done.first, done.end, done.lines, done.seconds)
                with lock:
                    if done.fallback and done.fallback not in warned_of:
                        warned_of.add(done.fallback)
                        warn(done.fallback)
                    doubts.counts.update(done.doubts.counts)
                    progress.advance(done.end - done.first)

            has_gpus = backend.local_gpus() or (settings.ray_address and settings.device == "cuda")
            work_through(_batches(missing, backend.at_once["cuda" if has_gpus else "cpu"]), backend, settings, store)
        doubts.warn(backend.cutting(settings))


def _batches(missing: Iterable[tuple[int, Row]], most: int) -> Iterator[Batch]:
    """Each is of consecutive rows."""
    count = itertools.count()
    for _, run in itertools.groupby(missing, lambda it: it[0] - next(count)):
        for batch in batched(run, lambda it: len(it[1]["document"]), BATCH_CHARACTERS, most):
            yield Batch(batch[0][0], [row for _, row in batch])


class _Stop(BaseException):
    """It may come at any moment, and a handler of errors would take it for a fault of the model."""


def _stop(_: int) -> None:
    raise _Stop
