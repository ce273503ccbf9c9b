"""Column names, and the text of a record."""

import ast
import contextlib
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gapsum.records.types import Record, place
from gapsum.runtime.errors import GapsumError

# In order of preference.
TEXT_FIELDS = (
    "text",
    "document",
    "article",
    "content",
    "body",
    "raw_content",
    "maintext",
    "article_text",
    "email_body",
    "documents",
    "description",
)
MORE_TEXT_FIELDS = ("selftext_without_tldr", "dialogue", "src", "source")
# As often a blurb, a publisher or an address as the text.
VAGUE_FIELDS = ("description", "src", "source")
SUMMARY_FIELDS = (
    *("summary", "summaries", "highlights", "abstract", "abstract_text", "subject_line", "tldr", "headline"),
    *("reference", "references", "tgt", "target"),
)
ID_FIELDS = ("id", "article_id", "bill_id", "external_id", "publication_number")
USUAL_FIELDS = frozenset({*TEXT_FIELDS, *MORE_TEXT_FIELDS, *SUMMARY_FIELDS, *ID_FIELDS})
_QUOTED = re.compile(r""" "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' """, re.VERBOSE)
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[,\s]*)*\]", re.VERBOSE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_END = re.compile("\r*\n|\r")
_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}


class NoTextError(Exception):
    """Why a record has no text."""


class Differing(tuple[Any, ...]):
    """The cells of columns that have the same name and other values. Only reading that column is an error."""


def fold(name: str) -> str:
    """A column's name as it is compared."""
    return name.strip().casefold()


def folded_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Fold the keys. Of `Text` and `text`, the second gets the folded name, and the first keeps its own spelling."""
    folded = {key.strip().casefold(): value for key, value in fields.items()}
    if len(folded) < len(fields):
        winners = {fold(key): key for key in fields} | {key: key for key in fields if key == fold(key)}
        return {fold(key) if winners[fold(key)] == key else key: value for key, value in fields.items()}
    return folded


def column_names(header: Sequence[str | None], wanted: Sequence[str]) -> list[str]:
    """Fold a header's cells as `folded_keys` would. Columns that may be read share a name, to be found `Differing`."""
    spellings = [(cell or "").strip() for cell in header]
    names = {spelling: name for name, spelling in folded_keys({cell: cell for cell in spellings}).items()}
    return [fold(cell) if fold(cell) in {*USUAL_FIELDS, *wanted} else names[cell] for cell in spellings]


def fields_of(names: Sequence[str], cells: Iterable[Any]) -> dict[str, Any]:
    """A row by its folded column names. Columns without a name are left out."""
    fields: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        if fields.get(name) in (None, ""):
            fields[name] = cell
        elif cell not in (None, "", fields[name]):
            fields[name] = Differing((fields[name], cell))
    fields.pop("", None)
    return fields


def id_of(fields: Mapping[str, Any], names: Sequence[str] = ID_FIELDS) -> str | None:
    given = next((fields[name] for name in names if name in fields), None)
    while isinstance(given, Differing):  # Joined tables each bring their own.
        given = given[0]
    return None if given is None or given != given else as_text(str(given), "id").strip() or None


def text_names(text_field: str | None) -> tuple[str, ...]:
    return TEXT_FIELDS if text_field is None else (fold(text_field),)


def text_of(record: Record, text_field: str | None = None) -> str:
    """The text in the column `text_field`, or else in the first of TEXT_FIELDS that the record has."""
    names = text_names(text_field)
    try:
        return text_in(record.fields, next((name for name in names if name in record.fields), names[0]))
    except NoTextError as error:
        raise GapsumError(f"{place(record.file, record.line)}: {error}.") from None


def text_in(fields: dict[str, Any], name: str) -> str:
    if name in fields:
        return as_text(fields[name], name)
    remedy = "name the column of the text with --text-field"
    for key, value in fields.items():
        if len(fields) <= 5 and key.isprintable() and value and isinstance(value, list) and isinstance(value[0], dict):
            remedy += f", or, if the records are inside '{key}', write them one to a line (jq -c '.{key}[]')"
            break
    raise NoTextError(f"there is no column '{name}' (found: {listed_columns(fields)}); {remedy}")


def listed_columns(fields: Mapping[str, Any]) -> str:
    """The first columns' names, for a message."""
    names = (f"'{key[:40]}'" if key.isprintable() else ascii(key[:40]) for key in list(fields)[:20])
    return ", ".join(names) or "none"


def as_text(value: Any, name: str) -> str:
    """`value` with "\\n" as line end, no NUL and no lone surrogate. A list of strings gives a line for each."""
    if not isinstance(value, str):
        value = _string(value, name)
    if "\r" in value:
        value = _LINE_END.sub("\n", value)
    if "\0" in value:
        value = value.replace("\0", "")
    if not value.isascii():
        try:
            value.encode("utf-16-le")  # The quickest test for surrogates.
        except UnicodeEncodeError:
            value = _SURROGATE.sub("\ufffd", value)
    return value


def cell_text(value: Any, name: str) -> str:
    """As `as_text`, for a summary: a number is text, and so is an empty cell, which pandas turns into null or NaN."""
    if value is None or value != value:
        return ""
    return str(value) if isinstance(value, numbers.Number) and not isinstance(value, bool) else as_text(value, name)


def several(value: Any, name: str) -> list[Any]:
    """The items of a list, or else the one value. In CSV, a column that is named for a list holds it as printed."""
    if name in ("references", "summaries") and isinstance(value, str) and _PRINTED_LIST.fullmatch(value):
        with contextlib.suppress(SyntaxError, ValueError):
            # One by one, since NumPy prints no commas.
            return [ast.literal_eval(item) for item in _QUOTED.findall(value)]
    return list(value) if isinstance(value, list | tuple) and not isinstance(value, Differing) else [value]


def _string(value: Any, name: str) -> str:
    if isinstance(value, Differing):
        raise NoTextError(f"two columns are named '{name}', and they differ; rename one of them")
    if isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            return "\n".join(value)
        raise NoTextError(f"'{name}' is a list that holds more than strings, where text is needed")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise NoTextError(f"'{name}' holds bytes that are not UTF-8 text") from None
    raise NoTextError(f"'{name}' is {_KINDS.get(type(value), f'of type {type(value).__name__}')}, where text is needed")
