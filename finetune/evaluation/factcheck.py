"""`gapsum factcheck`: each row again, with how well its document supports its summary."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.data.documents import as_json
from finetune.data.in_memory import passing_file
from finetune.evaluation.files import prediction_files, prediction_records, rules_of_run
from finetune.evaluation.rows import checked_fields, column_in, spellings
from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.settings import CHECKER_HELP, SUPPORTED, UNCHECKED, fetch_checker
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.model.device import DeviceSettings
from gapsum.records import (
    STDIN,
    TEXT_FIELDS,
    NoTextError,
    Record,
    cell_text,
    choice_note,
    encoding_setting,
    fold,
    is_pipe,
    place,
)
from gapsum.runtime.batching import as_they_arrive
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json_lines
from gapsum.runtime.progress import Progress, say, say_once, warn
from gapsum.text.sentences import check_language

_MOST_FROM_A_PIPE = 512


@dataclass(frozen=True, kw_only=True)
class FactcheckSettings(DeviceSettings):
    """The settings of `gapsum factcheck`."""

    file: str = setting(
        "records with `document` and `prediction`, or a run's folder; - is standard input",
        STDIN,
        positional=True,
        convert=passing_file,
    )
    model: str | None = setting(CHECKER_HELP, None, metavar="CHECKER")
    language: str | None = setting(
        "the ISO 639-1 code of the text, for finding sentence ends (default: a run's own, or en)", None, metavar="CODE"
    )
    encoding: str = encoding_setting()
    document_field: str | None = setting(
        "the column of the documents (default: document or a usual name)", None, metavar="NAME", topic="Columns"
    )
    prediction_field: str | None = setting(
        "the column of the summaries (default: prediction, or else summary)", None, metavar="NAME"
    )

    def _check_together(self) -> None:
        super()._check_together()
        check_language(self.language or "en")


def factcheck(settings: FactcheckSettings) -> Iterator[dict[str, Any]]:
    """The rows, in order, each with `support` and `sentences`.

    A row that the checker cannot read has the support None, and `unchecked` says why. If it can read none, a
    `GapsumError` follows the last row.
    """
    _check(settings)
    return _checked_rows(settings)


def _checked_rows(settings: FactcheckSettings) -> Iterator[dict[str, Any]]:
    checker = Checker(settings.model, settings.device, settings.language or rules_of_run(settings.file).language)
    documents = (
        [fold(settings.document_field)] if settings.document_field else [*dict.fromkeys(["document", *TEXT_FIELDS])]
    )
    summaries = (
        [fold(settings.prediction_field)] if settings.prediction_field else [*spellings("prediction"), "summary"]
    )
    rows = (
        (record, _text(record, documents, "document"), _text(record, summaries, "prediction"))
        for record in prediction_records(settings.file, [*documents, *summaries], settings.encoding)
    )
    first = list(itertools.islice(rows, 1))  # A wrong column is refused before a model is fetched.
    every = itertools.chain(first, rows)
    for group in as_they_arrive(every, _MOST_FROM_A_PIPE) if is_pipe(settings.file) else [every]:
        waiting, read = itertools.tee(group)
        for checked, (record, document, summary) in zip(checker.check(it[1:] for it in read), waiting, strict=True):
            if summary.strip() and not document.strip():
                warn(f"{place(record.file, record.line)} has no document, so its support is 0.")
            yield _with_added(record, {"document": document, "prediction": summary} | checked)
    checker.require_some_read()


def _text(record: Record, names: Sequence[str], role: str) -> str:
    where = place(record.file, record.line)
    column = column_in(record.fields, names, where, flag := f"--{role}-field")
    if column != names[0]:
        say_once(choice_note(f"{role.title()}s", column, [it for it in names if it in record.fields][1:], flag))
    try:
        return cell_text(record.fields[column], column)
    except NoTextError as error:
        raise GapsumError(f"{where}: {error}.") from None


def _with_added(record: Record, added: dict[str, Any]) -> dict[str, Any]:
    """An earlier check is replaced, but a user's own column of such a name is kept."""
    row = {name: as_json(value) for name, value in record.fields.items()}
    earlier = checked_fields(row) or {}
    if UNCHECKED in earlier:
        del row[UNCHECKED]
    own = [name for name in added if name not in earlier]
    return row | {f"input_{name}": row[name] for name in own if row.get(name) not in (None, added[name])} | added


def _check(settings: FactcheckSettings) -> None:
    prediction_files(settings.file)
    checker_kind(settings.model)


def _print_rows(settings: FactcheckSettings) -> None:
    count = doubted = unchecked = 0
    with Progress("Checking", None, "summaries", shown=settings.file != STDIN and not sys.stdout.isatty()) as progress:
        for row in factcheck(settings):
            print_json_lines([row], flush=True)
            if row["support"] is None:
                unchecked += 1
            else:
                count, doubted = count + 1, doubted + (row["support"] < SUPPORTED)
            progress.advance()
    say(f"{doubted:,} of {count:,} summaries have a support under {SUPPORTED}.")
    if unchecked:
        warn(
            f"{unchecked:,} more have no support, since the checker cannot read them. See `{UNCHECKED}` in their rows."
        )


COMMAND = Command(
    FactcheckSettings, _print_rows, check=_check, fetch=lambda settings: fetch_checker(settings.model), kind="model"
)
