"""Runs `gapsum summarize`, which gives one output row with a summary for each input record."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.data.dataset import fetch_dataset
from finetune.evaluation.support.settings import DEFAULT_CHECKER
from finetune.summarizing.batch.job import SummariesJob, summaries_progress
from finetune.summarizing.batch.output import SummariesFile, read_job_record
from finetune.summarizing.batch.rows import Row, open_rows, with_summary
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.language import with_detected_language
from finetune.summarizing.settings import DEFAULT_CHOICE
from finetune.summarizing.summarizer import SummaryWarnings, backend_for_checks, create_backend
from gapsum.commands.command import Command
from gapsum.io import storage
from gapsum.io.folder import file_job_folder, require_same_settings
from gapsum.io.models.model_source import saved_model_folder
from gapsum.labelled.catalog import find_known_dataset
from gapsum.model.checkpoints.copies import copy_or_original, forget_copies, job_of_copy, keep_copy, needs_copy
from gapsum.model.checkpoints.source import find_checkpoint_source
from gapsum.records import Rejected, find_files, is_pipe
from gapsum.runtime.batching import batches_on_arrival
from gapsum.runtime.output import print_json_lines
from gapsum.runtime.progress import Progress
from gapsum.text.language import read_ahead

_MAX_ROWS_FROM_PIPE = 1024


def summarize(settings: SummarizeSettings) -> Iterator[dict[str, Any]]:
    """Return an iterator with one row for each record, in order. A row comes as soon as its turn allows.

    With `out`, the call itself writes the whole file, and the rows are then read from it.
    """
    if settings.out is None:
        return _stream_rows(resolve_defaults(settings))
    rows = open_rows(settings)
    language_origin = _language_origin(settings)
    settings = resolve_defaults(settings)
    _copy_checkpoint(settings)
    settings = _with_model_of_job(settings)
    if not _stored_settings(str(settings.out)):  # A job that has begun keeps its language.
        settings, rows = _with_language(settings, rows)
    backend = create_backend(settings)
    backend.language_origin = language_origin
    job = SummariesJob(settings, backend)
    job.run(rows)
    return job.output.stored_rows()


def resolve_defaults(settings: SummarizeSettings) -> SummarizeSettings:
    """Decide `--cut`, `--choose` and `--checker` where they are not given, so that a job stores and keeps them.

    A flag comes first, then the value that the job in `--out` has stored, and then the default. A job's stored
    language is filled in too.
    """
    stored = _stored_settings(settings.out) if settings.out else {}
    settings = dataclasses.replace(settings, language=settings.language or stored.get("language"))
    if settings._resolve_model().is_endpoint:  # A server gets whole documents, and writes no candidates.
        return settings
    are_known_datasets = all(find_known_dataset(path) for path in settings._inputs)
    decided: dict[str, Any] = {"cut": settings.cut, "choose": settings.choose}
    if settings.cut is None:
        reads_whole_documents = settings.two_stage or settings.windows
        decided["cut"] = stored.get("cut", are_known_datasets) and not reads_whole_documents
    if settings.choose is None and settings.candidates:
        decided["choose"] = stored.get("choose") or DEFAULT_CHOICE
    if settings.choose == "support":
        decided["checker"] = settings.checker or stored.get("checker") or DEFAULT_CHECKER
    require_same_settings(str(settings.out), stored, decided)
    return dataclasses.replace(settings, **decided)


def _language_origin(given: SummarizeSettings) -> str | None:
    """Return where the language will come from if these settings get one later, or None if it was given."""
    if given.language:
        return None
    return "the job" if given.out and _stored_settings(given.out) else "the text"


def _with_language(
    settings: SummarizeSettings, rows: Iterator[Row | Rejected]
) -> tuple[SummarizeSettings, Iterator[Row | Rejected]]:
    """Return the settings with any language that is detected in the first rows, and an iterator over all rows."""
    sample, rows = read_ahead(rows, may_wait=any(map(is_pipe, settings._inputs)))
    documents = (row["document"] for row in sample if not isinstance(row, Rejected))
    return with_detected_language(settings, settings._resolve_model(), documents), rows


def _stored_settings(out: str) -> dict[str, Any]:
    """Return the settings of the job that writes `out`, if it has stored any row."""
    output = SummariesFile(out, {})
    return output.stored_settings if output.is_continued else {}


def _starting_models(settings: SummarizeSettings) -> list[str]:
    """Return MODEL if it has files, and the job has stored no row of it yet."""
    is_new_job = settings.out and not _stored_settings(settings.out)
    return [settings.model] if is_new_job and not settings._resolve_model().is_endpoint else []


def _copy_checkpoint(settings: SummarizeSettings) -> None:
    """Give a new job its own copy of a checkpoint's model, so that all its rows come from the same step."""
    out = str(settings.out)
    folder = storage.absolute(file_job_folder(out))
    for model in _starting_models(settings):
        earlier_job = read_job_record(out)
        is_own_copy = job_of_copy(storage.absolute(model)) == folder
        # The user has removed that job's output, to begin anew.
        replaces_copies = bool(earlier_job and earlier_job["rows"]) and not is_own_copy
        if replaces_copies or needs_copy(model, folder):
            backend_for_checks(settings)  # Nothing is removed or copied for a job that cannot work.
        if replaces_copies:
            forget_copies(folder)
        keep_copy(model, folder)


def _with_model_of_job(settings: SummarizeSettings) -> SummarizeSettings:
    """Return the settings with the model that the job has taken for MODEL: its copy, or a run's earlier result."""
    if settings.out is None or settings._resolve_model().is_endpoint:
        return settings
    model = copy_or_original(settings.model, file_job_folder(settings.out))
    source = find_checkpoint_source(model)
    if source and source.has_older_model and _stored_settings(settings.out):
        model = saved_model_folder(model)
    return dataclasses.replace(settings, model=model)


def _stream_rows(settings: SummarizeSettings) -> Iterator[Row]:
    """Load the model in this process, and yield each row with its summary. Nothing is stored."""
    language_origin = _language_origin(settings)
    settings, records = _with_language(settings, open_rows(settings))
    rows = map(_require_readable, records)
    backend = create_backend(settings)
    backend.language_origin = language_origin
    backend.load()
    backend.print_settings()

    groups: Iterable[Iterable[Row]] = [rows]
    if any(is_pipe(path) for path in settings._inputs):
        # The backend reads ahead to fill its batches. From a pipe it gets only what has arrived, so no row must wait.
        groups = batches_on_arrival(rows, _MAX_ROWS_FROM_PIPE)
    warnings = SummaryWarnings()
    for group in groups:
        rows_to_yield, rows_to_summarize = itertools.tee(group)
        summaries = backend.summarize((row["document"] for row in rows_to_summarize), settings)
        for summary, row in zip(summaries, rows_to_yield, strict=True):
            warnings.add(summary)
            yield with_summary(row, summary)
    warnings.warn(backend.long_document_warning(settings))
    warnings.require_answers()


def _require_readable(row: Row | Rejected) -> Row:
    """Return the row, or raise the error of a record that could not be read."""
    if isinstance(row, Rejected):
        raise row.error()
    return row


def _check(settings: SummarizeSettings) -> None:
    """Raise if the inputs, the model or `--out` cannot be used. This loads no weights."""
    for path in settings._inputs:
        if find_known_dataset(path) is None:
            find_files([path])
    settings = _with_model_of_job(resolve_defaults(settings))
    backend = backend_for_checks(settings)
    if settings.out:
        SummariesJob(settings, backend)  # The constructor checks `--out`.


def _fetch(settings: SummarizeSettings) -> None:
    """Download the data sets and models that the command will need."""
    for path in settings._inputs:
        fetch_dataset(path, settings)
    settings._fetch_models()


def _run(settings: SummarizeSettings) -> None:
    """Summarize the inputs into `--out`, or else onto standard output."""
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
    starting_models=_starting_models,
    kind=lambda settings: "ray" if settings.out else "model",
    workers_take_gpus=True,
    progress=summaries_progress,
    owns_folder=lambda settings: settings.out and file_job_folder(settings.out),
)
