"""The lines that `summarize` and `baseline` print, and `evaluate` reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from finetune.data.rows import Labelled
from gapsum.records import NoTextError, as_text
from gapsum.runtime.errors import GapsumError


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


def checked_row(
    fields: Mapping[str, Any], where: str, prediction_field: str = "prediction", reference_field: str = "reference"
) -> PredictionRow:
    """A list of predictions is one text, a sentence an item. A list of references is several references."""
    for name, flag in ((prediction_field, "--prediction-field"), (reference_field, "--reference-field")):
        if name not in fields:
            found = ", ".join(repr(key[:40]) for key in list(fields)[:20]) or "none"
            raise GapsumError(
                f"{where}: there is no column '{name}' (found: {found}). Add it, or name another with {flag}."
            )
    given = fields[reference_field]
    try:
        prediction = _text(fields[prediction_field], prediction_field)
        references = [_text(item, reference_field) for item in (given if isinstance(given, list | tuple) else [given])]
        document = _text(fields.get("document"), "document")
    except NoTextError as error:
        raise GapsumError(f"{where}: {error}.") from None
    if not (references := [reference for reference in references if reference.strip()]):
        raise GapsumError(f"{where}: '{reference_field}' is empty. Give the row a reference, or remove it.")
    identifier = fields.get("id")
    return PredictionRow(
        where, None if identifier in (None, "") else str(identifier), document, prediction, tuple(references)
    )


def _text(value: Any, name: str) -> str:
    # pandas turns an empty cell into null or NaN.
    return "" if value is None or value != value else as_text(value, name)
