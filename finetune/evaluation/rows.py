"""The lines that `summarize` and `baseline` print, and `evaluate` reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.data.rows import Labelled
from finetune.evaluation.support.settings import UNCHECKED
from gapsum.records import SUMMARY_FIELDS, NoTextError, cell_text, id_of, listed_columns, several
from gapsum.runtime.errors import GapsumError


class NoReferenceError(GapsumError):
    """A row's reference is blank or absent."""

    row: "PredictionRow"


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
    references: tuple[str, ...]
    # The fields that `factcheck` adds, where it has them.
    checked: Mapping[str, Any] | None = None


def spellings(name: str) -> tuple[str, ...]:
    """The columns that `name` stands for. Hugging Face's `evaluate` has the usual two in the plural."""
    return (name, f"{name}s") if name in ("prediction", "reference") else (name,)


def checked_row(
    fields: Mapping[str, Any], where: str, prediction_field: str = "prediction", reference_field: str = "reference"
) -> PredictionRow:
    """A list of predictions is one text, a sentence an item. A list of references is several references."""
    prediction_field = column_in(fields, spellings(prediction_field), where, "--prediction-field")
    column = _first_in(fields, spellings(reference_field))
    try:
        prediction = cell_text(fields[prediction_field], prediction_field)
        references = [cell_text(item, column) for item in several(fields[column], column)] if column else []
        document = cell_text(fields.get("document"), "document")
    except NoTextError as error:
        raise GapsumError(f"{where}: {error}.") from None
    written = tuple(reference for reference in references if reference.strip())
    row = PredictionRow(where, id_of(fields, ("id",)), document, prediction, written, checked_fields(fields))
    if written:
        return row
    cause = f"{where}: '{column}' is empty. Give the row a reference, or remove it."
    if not column:
        cause = _absence(fields, reference_field, where, "--reference-field")
        # `summarize` and `baseline` write no column for a blank reference. One under another name is not blank.
        others = (fields[name] for name in SUMMARY_FIELDS if name in fields and name != prediction_field)
        if not row.checked and any(value != prediction for value in others):
            raise GapsumError(cause)
    lacking = NoReferenceError(cause)
    lacking.row = row
    raise lacking


def checked_fields(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """A user's own column may be named `support` too."""
    support, sentences = fields.get("support"), fields.get("sentences")
    if support is None and sentences == [] and isinstance(fields.get(UNCHECKED), str):
        return {"support": None, "sentences": [], UNCHECKED: fields[UNCHECKED]}
    if not (isinstance(support, int | float) and isinstance(sentences, list)):
        return None
    is_ours = all(isinstance(it, dict) and "absent_words" in it for it in sentences)
    return {"support": support, "sentences": sentences} if is_ours else None


def column_in(fields: Mapping[str, Any], names: Sequence[str], where: str, flag: str) -> str:
    """The first of `names` that the row has."""
    if found := _first_in(fields, names):
        return found
    raise GapsumError(_absence(fields, names[0], where, flag))


def _first_in(fields: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def _absence(fields: Mapping[str, Any], name: str, where: str, flag: str) -> str:
    return (
        f"{where}: there is no column '{name}' (found: {listed_columns(fields)}). Add it, or name another with {flag}."
    )
