"""`gapsum factcheck` prints each row again, with a score for how well its document supports its summary."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from finetune.data.documents import as_json
from finetune.data.in_memory import rows_to_temporary_file
from finetune.evaluation.files import language_of_predictions, prediction_files, prediction_records
from finetune.evaluation.rows import column_aliases, factcheck_fields, require_column
from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.settings import CHECKER_HELP, SUPPORT_THRESHOLD, UNCHECKED_KEY, fetch_checker
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.model.device import DeviceSettings
from gapsum.records import (
    STDIN,
    TEXT_FIELDS,
    NoTextError,
    Record,
    cell_text,
    column_choice_note,
    encoding_setting,
    fold_name,
    format_location,
    is_pipe,
)
from gapsum.runtime.batching import batches_on_arrival
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json_lines
from gapsum.runtime.progress import Progress, say, say_once, warn
from gapsum.text.language import choose_language, language_setting, read_ahead

_MAX_PIPE_BATCH_ROWS = 512


@dataclass(frozen=True, kw_only=True)
class FactcheckSettings(DeviceSettings):
    """These are the settings of `gapsum factcheck`."""

    file: str = setting(
        "a run's folder, or a file whose rows have `document` and `prediction`; - is standard input",
        STDIN,
        positional=True,
        convert=rows_to_temporary_file,
    )
    model: str | None = setting(CHECKER_HELP, None, metavar="CHECKER")
    language: str | None = language_setting(
        "the ISO 639-1 code of the text, for finding sentence ends (default: as stored, or else detected)"
    )
    encoding: str = encoding_setting()
    document_field: str | None = setting(
        "the column of the documents (default: document, or another usual name for text)",
        None,
        metavar="NAME",
        topic="Columns",
    )
    prediction_field: str | None = setting(
        "the column of the summaries (default: prediction, or else summary)", None, metavar="NAME"
    )


class _InputRow(NamedTuple):
    """Holds a record and the two texts to compare."""

    record: Record
    document: str
    summary: str


def factcheck(settings: FactcheckSettings) -> Iterator[dict[str, Any]]:
    """Return an iterator over the rows, in order, with `support` and `sentences` added to each.

    A row that the checker cannot read has the support None, and `unchecked` says why. If the checker can read no row
    at all, the iterator raises `GapsumError` after the last one.
    """
    _check(settings)
    return _output_rows(settings)


def _output_rows(settings: FactcheckSettings) -> Iterator[dict[str, Any]]:
    sample, rows = read_ahead(_read_rows(settings), may_wait=is_pipe(settings.file))
    summaries, documents = (row.summary for row in sample), (row.document for row in sample)
    language = choose_language(settings.language, language_of_predictions(settings.file), documents, summaries)
    checker = Checker(settings.model, settings.device, language)
    # Read one row first, so that a wrong column is refused before a model is downloaded.
    first_rows = list(itertools.islice(rows, 1))
    rows = itertools.chain(first_rows, rows)
    if is_pipe(settings.file):
        # Check whatever has arrived, since the writer may wait for an answer before it sends more.
        for batch in batches_on_arrival(rows, _MAX_PIPE_BATCH_ROWS):
            yield from _check_rows(batch, checker)
    else:
        yield from _check_rows(rows, checker)
    checker.require_any_checked()


def _read_rows(settings: FactcheckSettings) -> Iterator[_InputRow]:
    """Return an iterator over the records, each with its document and summary."""
    document_columns = list(dict.fromkeys(["document", *TEXT_FIELDS]))
    if settings.document_field:
        document_columns = [fold_name(settings.document_field)]
    summary_columns = [*column_aliases("prediction"), "summary"]
    if settings.prediction_field:
        summary_columns = [fold_name(settings.prediction_field)]
    return (
        _InputRow(
            record, _read_text(record, document_columns, "document"), _read_text(record, summary_columns, "prediction")
        )
        for record in prediction_records(settings.file, [*document_columns, *summary_columns], settings.encoding)
    )


def _read_text(record: Record, columns: Sequence[str], role: str) -> str:
    """Return the text in the first of `columns` that the record has. `role` is "document" or "prediction"."""
    where = format_location(record.file, record.line)
    flag = f"--{role}-field"
    column = require_column(record.fields, columns, where, flag)
    if column != columns[0]:
        passed_over = [name for name in columns if name in record.fields and name != column]
        say_once(column_choice_note(f"{role.title()}s", column, passed_over, flag))
    try:
        return cell_text(record.fields[column], column)
    except NoTextError as error:
        raise GapsumError(f"{where}: {error}.") from None


def _check_rows(rows: Iterable[_InputRow], checker: Checker) -> Iterator[dict[str, Any]]:
    """Yield each row's fields together with the checker's verdict."""
    # The checker reads a batch ahead, and `tee` holds the rows until their verdicts arrive.
    rows_to_yield, rows_to_check = itertools.tee(rows)
    verdicts = checker.check((row.document, row.summary) for row in rows_to_check)
    for verdict, (record, document, summary) in zip(verdicts, rows_to_yield, strict=True):
        if summary.strip() and not document.strip():
            warn(f"{format_location(record.file, record.line)} has no document, so its support is 0.")
        yield _merge_fields(record, {"document": document, "prediction": summary, **verdict})


def _merge_fields(record: Record, new_fields: dict[str, Any]) -> dict[str, Any]:
    """Return the record's fields with `new_fields` added.

    An earlier check's fields are replaced. A user's own column that would be overwritten is kept as `input_NAME`.
    """
    row = {name: as_json(value) for name, value in record.fields.items()}
    earlier_check = factcheck_fields(row) or {}
    if UNCHECKED_KEY in earlier_check:
        del row[UNCHECKED_KEY]
    for name, new_value in new_fields.items():
        old_value = row.get(name)
        if name not in earlier_check and old_value not in (None, new_value):
            row[f"input_{name}"] = old_value
    return row | new_fields


def _check(settings: FactcheckSettings) -> None:
    """Raise if the file is missing or --model names no checker, before any work is done."""
    prediction_files(settings.file)
    checker_kind(settings.model)


def _print_rows(settings: FactcheckSettings) -> None:
    """Print the rows as they are checked, and then say how many failed."""
    checked_count = unsupported_count = unchecked_count = 0
    with Progress("Checking", None, "summaries", shown=settings.file != STDIN and not sys.stdout.isatty()) as progress:
        for row in factcheck(settings):
            print_json_lines([row], flush=True)
            if row["support"] is None:
                unchecked_count += 1
            else:
                checked_count += 1
                if row["support"] < SUPPORT_THRESHOLD:
                    unsupported_count += 1
            progress.advance()
    say(f"{unsupported_count:,} of {checked_count:,} summaries have a support under {SUPPORT_THRESHOLD}.")
    if unchecked_count:
        warn(
            f"{unchecked_count:,} more were not scored, since the checker cannot read them. "
            f"See `{UNCHECKED_KEY}` in their rows."
        )


COMMAND = Command(
    FactcheckSettings, _print_rows, check=_check, fetch=lambda settings: fetch_checker(settings.model), kind="model"
)
