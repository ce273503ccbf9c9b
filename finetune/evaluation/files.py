"""Find and read predictions in a file, a run's folder or standard input."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from finetune.evaluation.rows import NoReferenceError, PredictionRow, column_aliases, parse_prediction_row
from finetune.evaluation.scoring import ScoringRules
from gapsum.io import formats, storage
from gapsum.io.folder import FILE_JOB_RECORD, file_job_folder
from gapsum.records import (
    STDIN,
    UTF_8,
    CorpusFile,
    Record,
    column_choice_note,
    find_files,
    format_location,
    format_suffix,
    is_http,
    read_records,
)
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import say_once, warn
from gapsum.text.language import StoredLanguage

_SCORES_FILES = ("eval/test/scores.json", "scores.json")


def prediction_records(path: str, columns: Sequence[str], encoding: str = UTF_8) -> Iterator[Record]:
    """Return the unparsed records of all files that `path` stands for."""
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
    """Yield the parsed rows, and warn of those without a reference, which are left out unless `unlabelled` is true.

    It is an error if no row has a reference, unless `unlabelled` is true and there are documents to analyse.
    """
    roles = {"prediction": column_aliases(prediction_field), "reference": column_aliases(reference_field)}
    row_count = unlabelled_count = 0
    first_error: NoReferenceError | None = None
    has_documents = False
    for record in prediction_records(path, [name for names in roles.values() for name in names], encoding):
        row_count += 1
        _note_column_choices(record, roles)
        try:
            yield parse_prediction_row(
                record.fields, format_location(record.file, record.line), prediction_field, reference_field
            )
        except NoReferenceError as error:
            unlabelled_count += 1
            if first_error is None:
                first_error = error
            if error.row.document:
                has_documents = True
            if unlabelled:
                yield error.row

    if first_error is None:
        return
    if unlabelled_count < row_count:
        left_out = "left out of ROUGE" if unlabelled else "left out"
        warn(
            f"{unlabelled_count:,} of {row_count:,} rows have no reference and are {left_out} "
            f"(first: {first_error.row.where})."
        )
    # A user who names the reference column expects ROUGE, so its absence is then always an error.
    elif unlabelled and has_documents and reference_field == "reference":
        say_once(f"No row of {format_location(path)} has a `reference`, so there is no ROUGE.")
    else:
        raise first_error


def _note_column_choices(record: Record, roles: Mapping[str, Sequence[str]]) -> None:
    """Say which column is read if a record has several for one role, such as `reference` and `references`."""
    for role, (chosen, *others) in roles.items():
        if others and record.fields.keys() >= {chosen, *others}:
            say_once(column_choice_note(f"{role.title()}s", chosen, others, f"--{role}-field"))


def prediction_files(path: str) -> list[CorpusFile]:
    """Return the files that `path` stands for, or raise if there are none. A run stands for its test predictions."""
    if path == STDIN and sys.stdin.isatty():
        raise GapsumError("Name a file of predictions or a run's folder, or pipe predictions in. See --help.")
    if predictions := _find_in_folder(path, "eval/test/predictions.jsonl", "predictions.jsonl"):
        return find_files([predictions])
    if _find_in_folder(path, "config.json"):
        raise MissingInputError(
            f"{path} has no eval/test/predictions.jsonl, which `gapsum finetune` writes at its end. "
            f"For other predictions: gapsum summarize {path} FILE | gapsum evaluate",
            path,
        )
    return find_files([path])


def read_scoring_rules(path: str) -> ScoringRules:
    """Return the rules that a run's test split was scored by, or the default rules if `path` is not a run."""
    scores_file = _find_in_folder(path, *_SCORES_FILES)
    if scores_file is None:
        return ScoringRules()
    return ScoringRules.from_signature(storage.read_bytes(scores_file).decode(errors="replace"))


def language_of_predictions(path: str) -> StoredLanguage | None:
    """Return the language that a run was tested in, or that `summarize --out` has stored beside its file."""
    if _find_in_folder(path, *_SCORES_FILES):
        return StoredLanguage(read_scoring_rules(path).language, f"the run {path}", is_binding=True)
    if path in (STDIN, "") or is_http(path) or format_suffix(path) != ".jsonl":
        return None
    record = storage.join(file_job_folder(path), FILE_JOB_RECORD)
    language = formats.SUMMARIES_JOB.read(record).get("language") if storage.exists(record) else None
    return StoredLanguage(language, f"the job that wrote {path}") if language else None


def _find_in_folder(path: str, *names: str) -> str | None:
    """Return the first of the named files that the folder `path` has. Return None if it has none or is no folder."""
    if path in (STDIN, "") or is_http(path):
        return None
    if storage.is_remote(path) and format_suffix(path) == ".jsonl":
        return None
    candidates = (storage.join(path, name) for name in names)
    return next(filter(storage.exists, candidates), None)
