"""`summarize --out`: it does the rows that the file lacks, after checking the others against the input."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import IO

from cluster.ray_data.job import REJECTED_FILE, warn_of_rejected
from finetune.summarizing.backends.base import Backend
from finetune.summarizing.batch.output import Output
from finetune.summarizing.batch.resuming import Alignment
from finetune.summarizing.batch.rows import Row
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.batch.workers import BATCH_CHARACTERS, Batch, Done, work_through
from finetune.summarizing.summarizer import Doubts
from gapsum.commands.settings import deciding_values
from gapsum.io import formats, storage
from gapsum.io.folder import owned
from gapsum.records import Rejected
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import StoppedError
from gapsum.runtime.output import json_line
from gapsum.runtime.progress import Progress, say, warn
from gapsum.runtime.signals import handling_stop_signals

# `gapsum status` knows a finished folder by it.
_MANIFEST = "manifest.json"


class SummariesJob:
    """Making one raises if the job may not write to its file, and changes nothing."""

    def __init__(self, settings: SummarizeSettings, backend: Backend) -> None:
        self._settings, self._backend, self._rejected = settings, backend, 0
        self._doubts = Doubts()
        self.output = self._checked_output()

    def _checked_output(self) -> Output:
        out = str(self._settings.out)
        output = Output(out, deciding_values(self._settings))
        if output.is_continued:
            self._backend.require_same_model(out, output.stored_settings)
        return output

    def run(self, rows: Iterable[Row | Rejected]) -> None:
        try:
            with handling_stop_signals(_stop), owned(self.output.folder):
                self.output = self._checked_output()  # Another job may have owned the folder in between.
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
            storage.writing(storage.join(output.folder, REJECTED_FILE)) as aside,
            storage.scratch_file(output.path) as (scratch, _),
        ):
            self._complete(self._accepted(rows, aside), scratch)
        output.finish()
        if not self._doubts.counts["unanswered"]:
            counts = {"rows": output.rows, "rejected": self._rejected}
            storage.write_json(storage.join(output.folder, _MANIFEST), formats.SUMMARIES_JOB.header | counts)

    def _complete(self, rows: Iterator[Row], scratch: IO[bytes]) -> None:
        """Checks all stored rows against the input before it changes any, and then does the missing ones."""
        output, backend, stored = self.output, self._backend, self.output.stored_settings
        alignment = Alignment(
            output,
            rows,
            scratch,
            must_ask_again=lambda row: backend.must_ask_again(row, stored),
            has_id_field=self._settings.id_field is not None,
        )
        first_new = list(itertools.islice(rows, 1))
        has_work = bool(first_new or alignment.placeholders)
        if has_work:
            backend.require_meant_server(str(self._settings.out), stored)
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

    def _accepted(self, rows: Iterable[Row | Rejected], aside: IO[bytes]) -> Iterator[Row]:
        for row in rows:
            if isinstance(row, Rejected):
                aside.write(json_line(formats.REJECTED.dump(row)))
                self._rejected += 1
            else:
                yield row

    def _summarize(self, gaps: Iterable[tuple[int, Row]], new: Iterable[tuple[int, Row]], done_before: int) -> None:
        settings, backend, output = self._settings, self._backend, self.output
        backend.introduce()
        if output.rows:
            unanswered = output.rows - done_before
            among = f", and with {unanswered:,} of those that lack a summary" if unanswered > 0 else ""
            say(f"Continuing after row {output.rows:,}{among}")
        output.note(weight_bytes=backend.weight_bytes())
        doubts, lock, warned_of = self._doubts, threading.Lock(), {backend.fallback}
        with Progress("Summarizing", None, "documents", done=done_before) as progress:

            def store(done: Done) -> None:
                output.add(done.first, done.end, done.lines, done.seconds)
                with lock:
                    if done.fallback and done.fallback not in warned_of:
                        warned_of.add(done.fallback)
                        warn(done.fallback)
                    doubts.counts.update(done.doubts.counts)
                    progress.advance(done.end - done.first)

            has_gpus = backend.local_gpus() or (settings.ray_address and settings.device == "cuda")
            most = backend.at_once["cuda" if has_gpus else "cpu"]
            work_through(itertools.chain(_batches(gaps, most), _batches(new, most)), backend, settings, store)
        doubts.warn(backend.warning_of_long_documents(settings))


def _batches(missing: Iterable[tuple[int, Row]], most: int) -> Iterator[Batch]:
    """Each is of consecutive rows."""
    count = itertools.count()
    for _, run in itertools.groupby(missing, lambda numbered: numbered[0] - next(count)):
        for batch in batched(run, lambda numbered: len(numbered[1]["document"]), BATCH_CHARACTERS, most):
            yield Batch(batch[0][0], [row for _, row in batch])


class _Stop(BaseException):
    """It may come at any moment, and a handler of errors would take it for a fault of the model."""


def _stop(_: int) -> None:
    raise _Stop
