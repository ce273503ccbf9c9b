"""Runs `summarize --out`: checks the stored rows against the input, and then summarizes the missing ones."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import IO

from cluster.ray_data.job import REJECTED_FILE, warn_of_rejected
from finetune.summarizing.backends.base import Backend
from finetune.summarizing.batch.output import SummariesFile
from finetune.summarizing.batch.resuming import ResumePlan
from finetune.summarizing.batch.rows import Row
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.batch.workers import BATCH_CHARACTERS, FinishedBatch, RowBatch, summarize_batches
from finetune.summarizing.summarizer import SummaryWarnings
from gapsum.commands.command import JobProgress
from gapsum.commands.settings import identity_values
from gapsum.io import formats, storage
from gapsum.io.folder import FILE_JOB_RECORD, own_folder
from gapsum.model.language import language_of_model
from gapsum.records import Rejected
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import StoppedError
from gapsum.runtime.output import json_line
from gapsum.runtime.progress import Progress, say, warn
from gapsum.runtime.signals import handling_stop_signals

# `gapsum status` takes a folder with this file for finished.
_MANIFEST_FILE = "manifest.json"


class SummariesJob:
    """Writes summaries to a file. The constructor changes nothing, and raises if the job may not write there."""

    def __init__(self, settings: SummarizeSettings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend
        self._rejected_count = 0
        self._warnings = SummaryWarnings()
        self.output = self._open_output()

    def _open_output(self) -> SummariesFile:
        """Return the output, after checking that its stored rows came from the same settings and model."""
        out = str(self._settings.out)
        output = SummariesFile(out, identity_values(self._settings))
        if output.is_continued:
            self._backend.require_same_model(out, output.stored_settings)
        return output

    def run(self, rows: Iterable[Row | Rejected]) -> None:
        """Own the job's folder, and summarize the rows that the file lacks."""
        try:
            with handling_stop_signals(_raise_stop_signal), own_folder(self.output.folder):
                self.output = self._open_output()  # Another job may have owned the folder in between.
                self._write(rows)
        except _StopSignal:
            raise StoppedError("Stopped. The same command continues the work.") from None
        warn_of_rejected(self._rejected_count, self.output.folder)
        say(f"{self.output.rows:,} rows are in {self._settings.out}")
        self._warnings.require_answers()

    def _write(self, rows: Iterable[Row | Rejected]) -> None:
        """Complete the file, and mark the job as finished unless some rows still need a retry."""
        output = self.output
        output.begin()
        with (
            contextlib.closing(output),
            storage.writing(storage.join(output.folder, REJECTED_FILE)) as rejected_file,
            storage.scratch_file(output.path) as (scratch, _),
        ):
            self._resume_and_summarize(self._set_aside_rejected(rows, rejected_file), scratch)
        output.finish()
        if not self._warnings.unanswered:
            counts = {"rows": output.rows, "rejected": self._rejected_count}
            storage.write_json(storage.join(output.folder, _MANIFEST_FILE), formats.SUMMARIES_JOB.header | counts)

    def _resume_and_summarize(self, rows: Iterator[Row], scratch: IO[bytes]) -> None:
        """Check all stored rows against the input before changing any, and then summarize the missing ones."""
        output = self.output
        backend = self._backend
        stored = output.stored_settings
        plan = ResumePlan(
            output,
            rows,
            scratch,
            needs_retry=lambda row: backend.needs_retry(row, stored),
            has_id_field=self._settings.id_field is not None,
        )

        # The plan has read the input up to the last stored row, so any further row is new.
        first_new = list(itertools.islice(rows, 1))
        has_work = bool(first_new or plan.placeholders)
        if has_work:
            backend.require_intended_server(str(self._settings.out), stored)
            storage.remove(storage.join(output.folder, _MANIFEST_FILE))
        if plan.needs_rewriting:
            output.rewrite(plan.unchanged_rows, plan.later_lines())
        else:
            output.adopt_parts()
        if has_work or not output.is_continued:
            # This must follow the rewriting, since the stored identity tells which rows need a retry.
            output.update_record(settings=output.record["settings"] | backend.identity())
        if has_work:
            new_rows = enumerate(itertools.chain(first_new, rows), plan.rows_read)
            self._summarize(plan.placeholder_rows(), new_rows, done_before=plan.rows_read - plan.placeholders)

    def _set_aside_rejected(self, rows: Iterable[Row | Rejected], rejected_file: IO[bytes]) -> Iterator[Row]:
        """Yield the good rows, and list the bad records in `rejected_file`."""
        for row in rows:
            if isinstance(row, Rejected):
                rejected_file.write(json_line(formats.REJECTED.dump(row)))
                self._rejected_count += 1
            else:
                yield row

    def _summarize(
        self, placeholder_rows: Iterable[tuple[int, Row]], new_rows: Iterable[tuple[int, Row]], done_before: int
    ) -> None:
        """Summarize the numbered rows that have a placeholder, and then those after the last stored row."""
        settings = self._settings
        backend = self._backend
        output = self.output
        backend.print_settings()
        if output.rows:
            unanswered = output.rows - done_before
            among = f", and with {unanswered:,} of those that lack a summary" if unanswered > 0 else ""
            say(f"Continuing after row {output.rows:,}{among}")
        of_model = language_of_model(backend.model)
        language = settings.language or (of_model.code if of_model else None)
        output.update_record(weight_bytes=backend.weight_bytes(), language=language)

        uses_gpus = backend.local_gpus() > 0 or (bool(settings.ray_address) and settings.device == "cuda")
        batch_size = backend.documents_per_batch["cuda" if uses_gpus else "cpu"]
        batches = itertools.chain(
            _consecutive_batches(placeholder_rows, batch_size), _consecutive_batches(new_rows, batch_size)
        )
        lock = threading.Lock()
        printed_warnings = {backend.cpu_fallback_warning}
        with Progress("Summarizing", None, "documents", done=done_before) as progress:

            def store(batch: FinishedBatch) -> None:
                """Store and count a batch. Any thread may call this."""
                output.add(batch.first, batch.end, batch.lines, batch.seconds)
                with lock:
                    if batch.cpu_fallback_warning and batch.cpu_fallback_warning not in printed_warnings:
                        printed_warnings.add(batch.cpu_fallback_warning)
                        warn(batch.cpu_fallback_warning)
                    self._warnings.merge(batch.warnings)
                    progress.advance(batch.end - batch.first)

            summarize_batches(batches, backend, settings, store)
        self._warnings.warn(backend.long_document_warning(settings))


def _consecutive_batches(numbered_rows: Iterable[tuple[int, Row]], batch_size: int) -> Iterator[RowBatch]:
    """Cut numbered rows into batches, each of which holds consecutive rows."""
    positions = itertools.count()

    def rows_skipped(numbered: tuple[int, Row]) -> int:
        """Return how many numbers are missing before this row. That stays the same among consecutive rows."""
        number, _ = numbered
        return number - next(positions)

    def characters(numbered: tuple[int, Row]) -> int:
        _, row = numbered
        return len(row["document"])

    for _, consecutive in itertools.groupby(numbered_rows, rows_skipped):
        for batch in batches_of_at_least(consecutive, characters, BATCH_CHARACTERS, batch_size):
            numbers, rows = zip(*batch, strict=True)
            yield RowBatch(numbers[0], list(rows))


class _StopSignal(BaseException):
    """Is raised by SIGTERM or Ctrl-C, at any moment. An `Exception` could be caught as a fault of the model."""


def _raise_stop_signal(_: int) -> None:
    raise _StopSignal


def summaries_progress(folder: str) -> JobProgress:
    """Return the progress in the folder beside a file of summaries. The job's record changes with each stored row."""
    names = storage.list_names(folder)
    if FILE_JOB_RECORD not in names:
        return JobProgress()
    record = storage.read_json(storage.join(folder, FILE_JOB_RECORD))
    return JobProgress(has_begun=True, finish_mark=0 if _MANIFEST_FILE in names else None, saved_work=record)
