"""Column names, and the text of a record."""

import re
from collections.abc import Iterable, Sequence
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
_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_END = re.compile("\r*\n|\r")
_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}


class NoTextError(Exception):
    """Why a record has no text."""


def fold(name: str) -> str:
    """A column's name as it is compared."""
    return name.strip().casefold()


def folded_keys(fields: dict[str, Any]) -> dict[str, Any]:
    folded = {key.strip().casefold(): value for key, value in fields.items()}
    if len(folded) < len(fields):  # Of `Text` and `text`, the second wins in either order.
        folded.update((key, value) for key, value in fields.items() if key in folded)
    return folded


def header_names(names: Iterable[str], where: str) -> list[str]:
    folded = [fold(name) for name in names]
    for name in folded:
        if name and folded.count(name) > 1:
            raise GapsumError(f"{where}: two columns are named '{name}'. Rename one of them.")
    return folded


def text_names(text_field: str | None) -> tuple[str, ...]:
    return TEXT_FIELDS if text_field is None else (fold(text_field),)


def text_of(record: Record, text_field: str | None = None) -> str:
    """The text in the column `text_field`, or else in the first of TEXT_FIELDS that the record has."""
    try:
        name = text_column(record.fields, text_names(text_field))
        return as_text(record.fields[name], name)
    except NoTextError as error:
        raise GapsumError(f"{place(record.file, record.line)}: {error}.") from None


def text_column(fields: dict[str, Any], names: Sequence[str]) -> str:
    """The first of `names` that is a column."""
    for name in names:
        if name in fields:
            return name
    remedy = "name the column of the text with --text-field"
    for key, value in fields.items():
        if len(fields) <= 5 and key.isprintable() and value and isinstance(value, list) and isinstance(value[0], dict):
            remedy += f", or, if the records are inside '{key}', write them one to a line (jq -c '.{key}[]')"
            break
    missing = names[0] if len(names) == len(TEXT_FIELDS) else names[-1]  # The one that was asked for or settled on.
    raise NoTextError(f"there is no column '{missing}' (found: {listed_columns(fields)}); {remedy}")


def listed_columns(fields: dict[str, Any]) -> str:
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


def _string(value: Any, name: str) -> str:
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
