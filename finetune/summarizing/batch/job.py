"""Runs `summarize --out`: checks the stored rows against the input, and then summarizes the missing ones."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import IO

from cluster.ray_data.job import REJECTED_FILE, warn_of_rejected
from finetune.summarizing.backends.base import Backend
from finetune.summarizing.batch.output import SummariesFile
from finetune.summarizing.batch.resuming import Alignment
from finetune.summarizing.batch.rows import Row
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.batch.workers import BATCH_CHARACTERS, FinishedBatch, RowBatch, summarize_batches
from finetune.summarizing.summarizer import SummaryWarnings
from gapsum.commands.command import JobProgress
from gapsum.commands.settings import deciding_values
from gapsum.io import formats, storage
from gapsum.io.folder import FILE_JOB_RECORD, owned
from gapsum.records import Rejected
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import StoppedError
from gapsum.runtime.output import json_line
from gapsum.runtime.progress import Progress, say, warn
from gapsum.runtime.signals import handling_stop_signals

# `gapsum status` takes a folder with this file for finished.
_MANIFEST = "manifest.json"


class SummariesJob:
    """Writes summaries to a file. The constructor changes nothing, and raises if the job may not write there."""

    def __init__(self, settings: SummarizeSettings, backend: Backend) -> None:
        self._settings, self._backend, self._rejected = settings, backend, 0
        self._doubts = SummaryWarnings()
        self.output = self._open_output()

    def _open_output(self) -> SummariesFile:
        """Return the output, after checking that its stored rows came from the same settings and model."""
        out = str(self._settings.out)
        output = SummariesFile(out, deciding_values(self._settings))
        if output.is_continued:
            self._backend.require_same_model(out, output.stored_settings)
        return output

    def run(self, rows: Iterable[Row | Rejected]) -> None:
        """Own the job's folder, and summarize the rows that the file lacks."""
        try:
            with handling_stop_signals(_stop), owned(self.output.folder):
                self.output = self._open_output()  # Another job may have owned the folder in between.
                self._write(rows)
        except _Stop:
            raise StoppedError("Stopped. The same command continues the work.") from None
        warn_of_rejected(self._rejected, self.output.folder)
        say(f"{self.output.rows:,} rows are in {self._settings.out}")
        self._doubts.require_answers()

    def _write(self, rows: Iterable[Row | Rejected]) -> None:
        output = self.output
        output.begin()
        with (
            contextlib.closing(output),
            storage.writing(storage.join(output.folder, REJECTED_FILE)) as rejected_file,
            storage.scratch_file(output.path) as (scratch, _),
        ):
            self._complete(self._set_aside_rejected(rows, rejected_file), scratch)
        output.finish()
        if not self._doubts.counts["unanswered"]:
            counts = {"rows": output.rows, "rejected": self._rejected}
            storage.write_json(storage.join(output.folder, _MANIFEST), formats.SUMMARIES_JOB.header | counts)

    def _complete(self, rows: Iterator[Row], scratch: IO[bytes]) -> None:
        """Check all stored rows against the input before changing any, and then summarize the missing ones."""
        output, backend, stored = self.output, self._backend, self.output.stored_settings
        alignment = Alignment(
            output,
            rows,
            scratch,
            needs_retry=lambda row: backend.needs_retry(row, stored),
            has_id_field=self._settings.id_field is not None,
        )
        first_new = list(itertools.islice(rows, 1))
        has_work = bool(first_new or alignment.placeholders)
        if has_work:
            backend.require_intended_server(str(self._settings.out), stored)
            storage.remove(storage.join(output.folder, _MANIFEST))
        if alignment.needs_rewriting:
            output.rewrite(alignment.unchanged, alignment.later_lines())
        else:
            output.adopt_parts()
        if has_work or not output.is_continued:
            # Only after the rewriting, since the stored identity tells which rows must be asked for again.
            output.note(settings=output.record["settings"] | backend.identity())
        if has_work:
            new = enumerate(itertools.chain(first_new, rows), alignment.rows_read)
            self._summarize(alignment.gaps(), new, done_before=alignment.rows_read - alignment.placeholders)

    def _set_aside_rejected(self, rows: Iterable[Row | Rejected], rejected_file: IO[bytes]) -> Iterator[Row]:
        """Yield the good rows, and list the bad records in `rejected_file`."""
        for row in rows:
            if isinstance(row, Rejected):
                rejected_file.write(json_line(formats.REJECTED.dump(row)))
                self._rejected += 1
            else:
                yield row

    def _summarize(self, gaps: Iterable[tuple[int, Row]], new: Iterable[tuple[int, Row]], done_before: int) -> None:
        """Summarize the numbered rows that have a placeholder, and then those after the last stored row."""
        settings, backend, output = self._settings, self._backend, self.output
        backend.introduce()
        if output.rows:
            unanswered = output.rows - done_before
            among = f", and with {unanswered:,} of those that lack a summary" if unanswered > 0 else ""
            say(f"Continuing after row {output.rows:,}{among}")
        output.note(weight_bytes=backend.weight_bytes())
        doubts, lock, warned_of = self._doubts, threading.Lock(), {backend.fallback}
        with Progress("Summarizing", None, "documents", done=done_before) as progress:

            def store(done: FinishedBatch) -> None:
                output.add(done.first, done.end, done.lines, done.seconds)
                with lock:
                    if done.fallback and done.fallback not in warned_of:
                        warned_of.add(done.fallback)
                        warn(done.fallback)
                    doubts.counts.update(done.doubts.counts)
                    progress.advance(done.end - done.first)

            has_gpus = backend.local_gpus() or (settings.ray_address and settings.device == "cuda")
            batch_size = backend.at_once["cuda" if has_gpus else "cpu"]
            batches = itertools.chain(_batches(gaps, batch_size), _batches(new, batch_size))
            summarize_batches(batches, backend, settings, store)
        doubts.warn(backend.warning_of_long_documents(settings))


def _batches(missing: Iterable[tuple[int, Row]], batch_size: int) -> Iterator[RowBatch]:
    """Cut numbered rows into batches, each of which holds consecutive rows."""
    positions = itertools.count()

    def rows_skipped(numbered: tuple[int, Row]) -> int:
        number, _ = numbered
        return number - next(positions)

    def characters(numbered: tuple[int, Row]) -> int:
        _, row = numbered
        return len(row["document"])

    for _, consecutive in itertools.groupby(missing, rows_skipped):
        for batch in batched(consecutive, characters, BATCH_CHARACTERS, batch_size):
            numbers, rows = zip(*batch, strict=True)
            yield RowBatch(numbers[0], list(rows))


class _Stop(BaseException):
    """Signals a stop. It may come at any moment, and an `Exception` would be taken for a fault of the model."""


def _stop(_: int) -> None:
    raise _Stop


def summaries_progress(folder: str) -> JobProgress:
    """Return the progress in the folder beside a file of summaries. The job's record changes with each stored row."""
    names = storage.list_names(folder)
    if FILE_JOB_RECORD not in names:
        return JobProgress()
    record = storage.read_json(storage.join(folder, FILE_JOB_RECORD))
    return JobProgress(has_begun=True, finish_mark=0 if _MANIFEST in names else None, saved_work=record)
