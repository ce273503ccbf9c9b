"""Where predictions are read from: a file, a run's folder, or standard input."""

import sys
from collections.abc import Iterator, Sequence

from finetune.evaluation.rows import NoReferenceError, PredictionRow, checked_row, spellings
from finetune.evaluation.scoring import ScoringRules
from gapsum.io import storage
from gapsum.records import (
    STDIN,
    UTF_8,
    CorpusFile,
    Record,
    choice_note,
    find_files,
    format_suffix,
    is_http,
    place,
    read_records,
)
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import say_once, warn


def prediction_records(path: str, columns: Sequence[str], encoding: str = UTF_8) -> Iterator[Record]:
    files = prediction_files(path)
    return (record for file in files for record in read_records(file.path, columns, encoding=encoding))


def read_predictions(
    path: str,
    prediction_field: str = "prediction",
    reference_field: str = "reference",
    *,
    unlabelled: bool = False,
    encoding: str = UTF_8,
) -> Iterator[PredictionRow]:
    """Rows without a reference are left out unless `unlabelled` is true. It is an error if that leaves none."""
    roles = {"prediction": spellings(prediction_field), "reference": spellings(reference_field)}
    count = lacking = 0
    first: tuple[str, NoReferenceError] | None = None
    has_documents = False
    for record in prediction_records(path, [name for names in roles.values() for name in names], encoding):
        count, where = count + 1, place(record.file, record.line)
        for role, (name, *others) in roles.items():
            if others and record.fields.keys() >= {name, *others}:
                say_once(choice_note(f"{role.title()}s", name, others, f"--{role}-field"))
        try:
            yield checked_row(record.fields, where, prediction_field, reference_field)
        except NoReferenceError as error:
            lacking, first = lacking + 1, first or (where, error)
            has_documents |= bool(error.row.document)
            if unlabelled:
                yield error.row
    if first and lacking == count:
        if not (unlabelled and has_documents and reference_field == "reference"):
            raise first[1]
        say_once(f"No row of {place(path)} has a `reference`, so there is no ROUGE.")
    elif first:
        left_out = "left out of ROUGE" if unlabelled else "left out"
        warn(f"{lacking:,} of {count:,} rows have no reference and are {left_out} (first: {first[0]}).")


def prediction_files(path: str) -> list[CorpusFile]:
    if path == STDIN and sys.stdin.isatty():
        raise GapsumError("Name a file of predictions or a run's folder, or pipe predictions in. See --help.")
    if predictions := _inside(path, "eval/test/predictions.jsonl", "predictions.jsonl"):
        return find_files([predictions])
    if _inside(path, "config.json"):
        raise MissingInputError(
            f"{path} has no eval/test/predictions.jsonl, which `gapsum finetune` writes at its end. "
            f"For other predictions: gapsum summarize {path} FILE | gapsum evaluate",
            path,
        )
    return find_files([path])


def rules_of_run(path: str) -> ScoringRules:
    """Those that a run was tested by. For anything else, the usual ones."""
    stored = _inside(path, "eval/test/scores.json", "scores.json")
    return ScoringRules.of_signature(storage.read_bytes(stored).decode(errors="replace") if stored else "")


def _inside(path: str, *names: str) -> str | None:
    """The first of the files that is there, if `path` is a folder."""
    if path in (STDIN, "") or is_http(path) or (storage.is_remote(path) and format_suffix(path) == ".jsonl"):
        return None
    return next(filter(storage.exists, (storage.join(path, name) for name in names)), None)
