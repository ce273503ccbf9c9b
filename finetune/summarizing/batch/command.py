"""`gapsum summarize`: a model's summary of each record."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from finetune.data.catalog import find_known_dataset
from finetune.data.dataset import fetch_dataset
from finetune.evaluation.support.settings import DEFAULT_CHECKER
from finetune.summarizing.batch.job import SummariesJob, summaries_progress
from finetune.summarizing.batch.output import SummariesFile
from finetune.summarizing.batch.rows import Row, open_rows, with_summary
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.settings import DEFAULT_CHOICE
from finetune.summarizing.summarizer import SummaryWarnings, backend_of
from gapsum.commands.command import Command
from gapsum.io.folder import folder_of_file_job, require_same
from gapsum.records import Rejected, find_files, is_pipe
from gapsum.runtime.batching import as_they_arrive
from gapsum.runtime.output import print_json_lines
from gapsum.runtime.progress import Progress

_MOST_FROM_A_PIPE = 1024


def summarize(settings: SummarizeSettings) -> Iterator[dict[str, Any]]:
    """One row for each record, in order, given as soon as it and those before it are done.

    With `out`, the call itself writes the whole file, and the rows are then read from it.
    """
    if settings.out is None:
        return _rows(with_decided_defaults(settings))
    rows, settings = open_rows(settings), with_decided_defaults(settings)
    (job := SummariesJob(settings, backend_of(settings))).run(rows)
    return job.output.stored_rows()


def with_decided_defaults(settings: SummarizeSettings) -> SummarizeSettings:
    """Decide `--cut`, `--choose` and `--checker` where they are not given, so that a job stores and keeps them.

    A flag comes first, then the value that the job in `--out` has stored, and then the default.
    """
    if settings._resolve_model().is_endpoint:  # A server gets whole documents, and writes no candidates.
        return settings
    stored = _stored_values(settings.out) if settings.out else {}
    are_known_sets = all(find_known_dataset(path) for path in settings._inputs)
    decided: dict[str, Any] = {"cut": settings.cut, "choose": settings.choose}
    if settings.cut is None:
        decided["cut"] = stored.get("cut", are_known_sets) and not (settings.two_stage or settings.windows)
    if settings.choose is None and settings.candidates:
        decided["choose"] = stored.get("choose") or DEFAULT_CHOICE
    if settings.choose == "support":
        decided["checker"] = settings.checker or stored.get("checker") or DEFAULT_CHECKER
    require_same(str(settings.out), stored, decided)
    return dataclasses.replace(settings, **decided)


def _stored_values(out: str) -> dict[str, Any]:
    """Return the settings of the job that writes `out`, if it has stored any row."""
    output = SummariesFile(out, {})
    return output.stored_settings if output.is_continued else {}


def _rows(settings: SummarizeSettings) -> Iterator[Row]:
    rows, backend, doubts = map(_good, open_rows(settings)), backend_of(settings), SummaryWarnings()
    backend.load()
    backend.introduce()
    for group in as_they_arrive(rows, _MOST_FROM_A_PIPE) if any(map(is_pipe, settings._inputs)) else [rows]:
        waiting, read = itertools.tee(group)
        for summary, row in zip(backend.summaries((it["document"] for it in read), settings), waiting, strict=True):
            doubts.add(summary)
            yield with_summary(row, summary)
    doubts.warn(backend.warning_of_long_documents(settings))
    doubts.require_answers()


def _good(row: Row | Rejected) -> Row:
    if isinstance(row, Rejected):
        raise row.error()
    return row


def _check(settings: SummarizeSettings) -> None:
    for path in settings._inputs:
        if find_known_dataset(path) is None:
            find_files([path])
    settings = with_decided_defaults(settings)
    backend = backend_of(settings)
    if settings.out:
        SummariesJob(settings, backend)


def _fetch(settings: SummarizeSettings) -> None:
    for path in settings._inputs:
        fetch_dataset(path, settings)
    settings._fetch_models()


def _run(settings: SummarizeSettings) -> None:
    rows = summarize(settings)
    if settings.out:
        return
    with Progress("Summarizing", None, "documents", shown=not sys.stdout.isatty()) as progress:
        for row in rows:
            print_json_lines([row], flush=True)
            progress.advance()


COMMAND = Command(
    SummarizeSettings,
    _run,
    check=_check,
    fetch=_fetch,
    kind=lambda settings: "ray" if settings.out else "model",
    workers_take_gpus=True,
    progress=summaries_progress,
    owns_folder=lambda settings: settings.out and folder_of_file_job(settings.out),
)
