"""The lines that `summarize` and `baseline` print, and `evaluate` reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from finetune.data.rows import Labelled
from gapsum.records import SUMMARY_FIELDS, NoTextError, cell_text, id_of, listed_columns, several
from gapsum.runtime.errors import GapsumError


class NoReferenceError(GapsumError):
    """A row's reference is blank or absent."""


def row_of(example: Labelled, prediction: str) -> dict[str, Any]:
    """`reference` is a string, a list where there are several, and absent where there is none."""
    row: dict[str, Any] = {"id": example.id, "document": example.document, "prediction": prediction}
    if references := example.references:
        row["reference"] = references[0] if len(references) == 1 else list(references)
    return row


@dataclass(frozen=True)
class PredictionRow:
    where: str  # As messages name it.
    id: str | None
    document: str  # Empty where there is none.
    prediction: str
    references: tuple[str, ...]  # At least one.


def spellings(name: str) -> tuple[str, ...]:
    """The columns that `name` stands for. Hugging Face's `evaluate` has the usual two in the plural."""
    return (name, f"{name}s") if name in ("prediction", "reference") else (name,)


def checked_row(
    fields: Mapping[str, Any], where: str, prediction_field: str = "prediction", reference_field: str = "reference"
) -> PredictionRow:
    """A list of predictions is one text, a sentence an item. A list of references is several references."""
    prediction_field = _column(fields, prediction_field, where, "--prediction-field", GapsumError)
    # `summarize` and `baseline` write no column for a blank reference. One under another name is not blank.
    if_absent = NoReferenceError if fields.keys().isdisjoint(SUMMARY_FIELDS) else GapsumError
    reference_field = _column(fields, reference_field, where, "--reference-field", if_absent)
    try:
        prediction = cell_text(fields[prediction_field], prediction_field)
        references = [cell_text(item, reference_field) for item in several(fields[reference_field], reference_field)]
        document = cell_text(fields.get("document"), "document")
    except NoTextError as error:
        raise GapsumError(f"{where}: {error}.") from None
    if not (references := [reference for reference in references if reference.strip()]):
        raise NoReferenceError(f"{where}: '{reference_field}' is empty. Give the row a reference, or remove it.")
    return PredictionRow(where, id_of(fields, ("id",)), document, prediction, tuple(references))


def _column(fields: Mapping[str, Any], name: str, where: str, flag: str, error: type[GapsumError]) -> str:
    for spelling in spellings(name):
        if spelling in fields:
            return spelling
    raise error(
        f"{where}: there is no column '{name}' (found: {listed_columns(fields)}). Add it, or name another with {flag}."
    )
