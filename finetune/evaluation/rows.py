"""Build and parse the rows that `summarize` and `baseline` print, and that `evaluate` reads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.evaluation.support.settings import UNCHECKED_KEY
from gapsum.labelled.rows import LabelledExample
from gapsum.records import SUMMARY_FIELDS, NoTextError, cell_items, cell_text, format_columns, record_id
from gapsum.runtime.errors import GapsumError
from gapsum.text.language import StoredLanguage, choose_language, read_ahead


@dataclass(frozen=True)
class PredictionRow:
    """Holds one prediction with all that it is scored against."""

    # The row's location, such as its file and line, for messages.
    where: str
    id: str | None
    # This is empty if the row has no document.
    document: str
    prediction: str
    references: tuple[str, ...]
    # The fields that `factcheck` added to the row, if any.
    checked: Mapping[str, Any] | None = None


class NoReferenceError(GapsumError):
    """A row's reference is blank or absent. A caller that can do without one finds the parsed row in `row`."""

    row: PredictionRow


def choose_language_of_rows(
    given: str | None, stored: StoredLanguage | None, rows: Iterable[PredictionRow]
) -> tuple[str, Iterator[PredictionRow]]:
    """Return the language to score the rows in, and an iterator over all of them.

    The references count first, so that all systems on one data set are scored alike.
    """
    sample, rows = read_ahead(rows)
    references = (row.references[0] for row in sample if row.references)
    documents, predictions = (row.document for row in sample), (row.prediction for row in sample)
    return choose_language(given, stored, references, documents, predictions), rows


def build_output_row(example: LabelledExample, prediction: str) -> dict[str, Any]:
    """Return the row to print. Its `reference` is a string, a list if there are several, or absent if there is none."""
    row: dict[str, Any] = {"id": example.id, "document": example.document, "prediction": prediction}
    if len(example.references) == 1:
        row["reference"] = example.references[0]
    elif example.references:
        row["reference"] = list(example.references)
    return row


def parse_prediction_row(
    fields: Mapping[str, Any], where: str, prediction_field: str = "prediction", reference_field: str = "reference"
) -> PredictionRow:
    """Parse a record's fields, and raise `NoReferenceError` if it has no reference.

    A list in the prediction column is one text, with a sentence in each item. A list in the reference column is
    several references.
    """
    prediction_column = require_column(fields, column_aliases(prediction_field), where, "--prediction-field")
    reference_column = _find_column(fields, column_aliases(reference_field))
    try:
        prediction = cell_text(fields[prediction_column], prediction_column)
        references = _read_references(fields, reference_column) if reference_column else ()
        document = cell_text(fields.get("document"), "document")
    except NoTextError as error:
        raise GapsumError(f"{where}: {error}.") from None
    row = PredictionRow(where, record_id(fields, ("id",)), document, prediction, references, factcheck_fields(fields))
    if references:
        return row

    if reference_column:
        message = f"{where}: '{reference_column}' is empty. Give the row a reference, or remove it."
    else:
        message = _missing_column_message(fields, reference_field, where, "--reference-field")
        # `summarize` and `baseline` write no column for a blank reference, so a missing column can be normal.
        # But another summary in the row is probably a reference under a name that the user must give.
        other_summaries = [fields[name] for name in SUMMARY_FIELDS if name in fields and name != prediction_column]
        if not row.checked and any(summary != prediction for summary in other_summaries):
            raise GapsumError(message)
    no_reference = NoReferenceError(message)
    no_reference.row = row
    raise no_reference


def _read_references(fields: Mapping[str, Any], column: str) -> tuple[str, ...]:
    """Return the texts in the reference column that are not blank."""
    texts = [cell_text(value, column) for value in cell_items(fields[column], column)]
    return tuple(text for text in texts if text.strip())


def factcheck_fields(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the fields that `factcheck` added to a row, or None if the row was not checked.

    The values must have the form that `factcheck` writes, since a user's own column may be named `support` too.
    """
    support = fields.get("support")
    sentences = fields.get("sentences")
    if support is None and sentences == [] and isinstance(fields.get(UNCHECKED_KEY), str):
        return {"support": None, "sentences": [], UNCHECKED_KEY: fields[UNCHECKED_KEY]}
    if not isinstance(support, int | float) or not isinstance(sentences, list):
        return None
    if not all(isinstance(sentence, dict) and "absent_words" in sentence for sentence in sentences):
        return None
    return {"support": support, "sentences": sentences}


def column_aliases(name: str) -> tuple[str, ...]:
    """Return the column names to try for `name`. Hugging Face's `evaluate` uses "predictions" and "references"."""
    if name in ("prediction", "reference"):
        return name, f"{name}s"
    return (name,)


def require_column(fields: Mapping[str, Any], names: Sequence[str], where: str, flag: str) -> str:
    """Return the first of `names` that the row has, or raise an error that points to `flag`."""
    column = _find_column(fields, names)
    if not column:
        raise GapsumError(_missing_column_message(fields, names[0], where, flag))
    return column


def _find_column(fields: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def _missing_column_message(fields: Mapping[str, Any], name: str, where: str, flag: str) -> str:
    return (
        f"{where}: there is no column '{name}' (found: {format_columns(fields)}). Add it, or name another with {flag}."
    )
