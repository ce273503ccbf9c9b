"""Compares column names, turns cells into text, and chooses the column that holds a file's documents."""

import ast
import contextlib
import itertools
import numbers
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.records.types import Record, Rejected, format_location
from gapsum.runtime.errors import GapsumError

# The usual names of columns, each list in order of preference.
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
SUMMARY_FIELDS = (
    "summary",
    "summaries",
    "highlights",
    "abstract",
    "abstract_text",
    "subject_line",
    "tldr",
    "headline",
    "reference",
    "references",
    "tgt",
    "target",
)
ID_FIELDS = ("id", "article_id", "bill_id", "external_id", "publication_number")
USUAL_FIELDS = frozenset({*TEXT_FIELDS, *MORE_TEXT_FIELDS, *SUMMARY_FIELDS, *ID_FIELDS})
# These columns hold a blurb, a publisher or an address as often as they hold the text.
VAGUE_FIELDS = ("description", "src", "source")

_QUOTED = re.compile(r""" "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' """, re.VERBOSE)
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[,\s]*)*\]", re.VERBOSE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_END = re.compile("\r*\n|\r")
_TYPE_NAMES = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}

_SAMPLE_RECORDS = 20
_NEVER_DOCUMENTS = {*ID_FIELDS, *SUMMARY_FIELDS, "title", "subject", "prediction"}
_MAX_LABEL_WORDS = 5
_MAX_BLURB_WORDS = 200
_CLEARLY_LONGER = 1.5
_SENTENCE_END = re.compile(r"[.!?。！？।]\W*$")
# In scripts without spaces, two characters count as a word.
_UNSPACED_WORD = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]{2}")


class NoTextError(Exception):
    """A record has no text. The message gives the reason, and the caller adds the file and line."""


class ConflictingCells(tuple[Any, ...]):
    """Holds the cells of two columns that have one name and different values. Only reading that column is an error."""


# Column names


def fold_name(name: str) -> str:
    """Return a column's name in the form in which names are compared: stripped and case-folded."""
    return name.strip().casefold()


def fold_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with folded keys. Of `Text` and `text`, the second gets the folded name and the first stays."""
    folded = {key.strip().casefold(): value for key, value in fields.items()}  # `fold_name` is inlined for speed.
    if len(folded) == len(fields):
        return folded
    owners = {fold_name(key): key for key in fields}
    owners.update({key: key for key in fields if key == fold_name(key)})
    new_names = {key: name for name, key in owners.items()}
    return {new_names.get(key, key): value for key, value in fields.items()}


def column_names(header: Sequence[str | None], wanted: Sequence[str]) -> list[str]:
    """Return the names in a header row, folded as `fold_keys` does it.

    Columns that may be read are always folded, so that `row_fields` notices when two of them conflict.
    """
    spellings = [(cell or "").strip() for cell in header]
    spelling_by_name = fold_keys({spelling: spelling for spelling in spellings})
    name_by_spelling = {spelling: name for name, spelling in spelling_by_name.items()}
    may_be_read = {*USUAL_FIELDS, *wanted}
    return [fold_name(cell) if fold_name(cell) in may_be_read else name_by_spelling[cell] for cell in spellings]


def row_fields(names: Sequence[str], cells: Iterable[Any]) -> dict[str, Any]:
    """Return a row's cells by column name. A short row ends in empty cells, and unnamed columns are left out."""
    fields: dict[str, Any] = {}
    for name, cell in zip(names, itertools.chain(cells, itertools.repeat("")), strict=False):
        if fields.get(name) in (None, ""):
            fields[name] = cell
        elif cell not in (None, "", fields[name]):
            fields[name] = ConflictingCells((fields[name], cell))
    fields.pop("", None)
    return fields


def text_column_names(text_field: str | None) -> tuple[str, ...]:
    """Return the column that `--text-field` names, or else the usual columns of text."""
    return TEXT_FIELDS if text_field is None else (fold_name(text_field),)


def format_columns(fields: Mapping[str, Any]) -> str:
    """Return the names of the first 20 columns, quoted for a message."""
    names = (f"'{key[:40]}'" if key.isprintable() else ascii(key[:40]) for key in list(fields)[:20])
    return ", ".join(names) or "none"


# The text in a cell


def record_id(fields: Mapping[str, Any], names: Sequence[str] = ID_FIELDS) -> str | None:
    """Return the id in the first of the columns `names` that the record has, or None if it is missing or empty."""
    value = next((fields[name] for name in names if name in fields), None)
    while isinstance(value, ConflictingCells):  # Joined tables each bring an id column, and the first counts.
        value = value[0]
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return None
    return as_text(str(value), "id").strip() or None


def record_text(record: Record, text_field: str | None = None) -> str:
    """Return the text in the column `text_field`, or else in the first of TEXT_FIELDS that the record has."""
    names = text_column_names(text_field)
    name = next((name for name in names if name in record.fields), names[0])
    try:
        return column_text(record.fields, name)
    except NoTextError as error:
        raise GapsumError(f"{format_location(record.file, record.line)}: {error}.") from None


def column_text(fields: dict[str, Any], name: str) -> str:
    """Return the text in the column `name`, or raise NoTextError."""
    if name in fields:
        return as_text(fields[name], name)
    remedy = "name the column of the text with --text-field"
    if key := _key_of_nested_records(fields):
        remedy += f", or, if the records are inside '{key}', write them one to a line (jq -c '.{key}[]')"
    raise NoTextError(f"there is no column '{name}' (found: {format_columns(fields)}); {remedy}")


def _key_of_nested_records(fields: Mapping[str, Any]) -> str | None:
    """Return the key of a list of objects, if the record has so few keys that it may only wrap that list."""
    if len(fields) > 5:
        return None
    for key, value in fields.items():
        if key.isprintable() and isinstance(value, list) and value and isinstance(value[0], dict):
            return key
    return None


def as_text(value: Any, name: str) -> str:
    """Return a cell of the column `name` as text with "\\n" as line end, no NUL and no lone surrogate.

    A list of strings gives a line for each. A value that is not text raises NoTextError.
    """
    if not isinstance(value, str):
        value = _to_string(value, name)
    if "\r" in value:
        value = _LINE_END.sub("\n", value)
    if "\0" in value:
        value = value.replace("\0", "")
    if not value.isascii():
        try:
            value.encode("utf-16-le")  # This is the quickest test for surrogates.
        except UnicodeEncodeError:
            value = _SURROGATE.sub("\ufffd", value)
    return value


def cell_text(value: Any, name: str) -> str:
    """Return a cell as `as_text` does, but also accept a number, and the null or NaN of pandas' empty cells."""
    if value is None or value != value:
        return ""
    if isinstance(value, numbers.Number) and not isinstance(value, bool):
        return str(value)
    return as_text(value, name)


def cell_items(value: Any, name: str) -> list[Any]:
    """Return the items of a cell that holds a list, or else the cell as the only item.

    In CSV, the columns `references` and `summaries` may hold a list as Python prints it.
    """
    if name in ("references", "summaries") and isinstance(value, str) and _PRINTED_LIST.fullmatch(value):
        with contextlib.suppress(SyntaxError, ValueError):
            # The items are parsed one by one, since NumPy prints no commas between them.
            return [ast.literal_eval(item) for item in _QUOTED.findall(value)]
    if isinstance(value, list | tuple) and not isinstance(value, ConflictingCells):
        return list(value)
    return [value]


def _to_string(value: Any, name: str) -> str:
    if isinstance(value, ConflictingCells):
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
    # The JSON reader's numbers may be of a subclass of float.
    kind = float if isinstance(value, float) else type(value)
    type_name = _TYPE_NAMES.get(kind, f"of type {kind.__name__}")
    raise NoTextError(f"'{name}' is {type_name}, where text is needed")


# The column of the documents


@dataclass(frozen=True)
class TextColumn:
    """This column was chosen to hold a file's documents."""

    name: str  # If the file has no such column, this is the one that was looked for first.
    preferred: tuple[str, ...] = ()  # A later record that has one of these columns is read from that one instead.
    passed_over: tuple[str, ...] = ()  # The user is told that these were candidates too.

    def of(self, fields: Mapping[str, Any]) -> str:
        """Return the name of the column to read in a record with these fields."""
        for name in self.preferred:
            if name in fields:
                return name
        return self.name


def column_choice_note(what: str, name: str, passed_over: Sequence[str], flag: str) -> str:
    """Return the line that tells the user which column is read, or "" if there was no choice."""
    if not passed_over:
        return ""
    others = ", ".join(f"'{other}'" for other in passed_over)
    return f"{what} are read from the column '{name}', not {others}. {flag} names another."


def with_text_column(
    items: Iterable[Record | Rejected], names: Sequence[str], reserved: Collection[str] = (), *, is_pipe: bool = False
) -> Iterator[tuple[Record | Rejected, TextColumn]]:
    """Yield each item of a file with the file's text column.

    The column is chosen once, from the first records that have any of `names`. `reserved` are columns with another
    role, which are never chosen.
    """
    items = iter(items)
    for item in items:
        if isinstance(item, Rejected) or item.fields.keys().isdisjoint(names):
            yield item, TextColumn(names[0])
            continue
        read_ahead: list[Record | Rejected] = [item]
        if len(names) == 1:
            column = TextColumn(names[0])
        else:
            present = [name for name in names if name in item.fields]
            if _needs_sample(item, present, is_pipe):
                read_ahead += itertools.islice(items, _SAMPLE_RECORDS - 1)
            sample = [record.fields for record in read_ahead if isinstance(record, Record)]
            column = _choose_column(sample, names, present, reserved)
        yield from zip(itertools.chain(read_ahead, items), itertools.repeat(column))


def _needs_sample(first: Record, present: Sequence[str], is_pipe: bool) -> bool:
    """Tell whether more records must be seen to choose among the usual columns that are `present` in the first."""
    if present[0] in VAGUE_FIELDS:
        return True
    if len(present) == 1:
        return False
    # The writer of a pipe may be waiting for an answer, so real text in its first record settles the choice.
    text = _sample_text(first.fields[present[0]])
    is_real_text = _count_words(text) > _MAX_LABEL_WORDS or _SENTENCE_END.search(text)
    return not (is_pipe and is_real_text)


def _choose_column(
    sample: Sequence[Mapping[str, Any]], names: Sequence[str], present: Sequence[str], reserved: Collection[str]
) -> TextColumn:
    """Choose the first usual column that is `present`, unless it holds labels or blurbs beside a column of text."""
    usual = present[0]
    texts = {name: [_sample_text(fields.get(name)) for fields in sample] for name in sample[0]}
    mean_words = {name: sum(map(_count_words, values)) / len(sample) for name, values in texts.items()}
    usual_words = mean_words[usual]
    others = [name for name in mean_words if name != usual and name not in _NEVER_DOCUMENTS and name not in reserved]
    holds_labels = usual_words <= _MAX_LABEL_WORDS and not any(map(_SENTENCE_END.search, texts[usual]))
    is_paired_with_target = usual in ("source", "src") and not mean_words.keys().isdisjoint(("target", "tgt"))

    rivals = []
    if usual in VAGUE_FIELDS and holds_labels:
        rivals = [name for name in others if mean_words[name] > usual_words]
    elif usual in VAGUE_FIELDS and usual_words <= _MAX_BLURB_WORDS and not is_paired_with_target:
        rivals = [name for name in others if mean_words[name] >= _CLEARLY_LONGER * usual_words]
    elif holds_labels:  # For example, `document` may hold a file's name beside `text`.
        min_words = max(2 * usual_words, _MAX_LABEL_WORDS / 2)
        rivals = [name for name in present[1:] if name not in VAGUE_FIELDS and mean_words[name] > min_words]
    if rivals:
        longest = max(rivals, key=mean_words.__getitem__)
        passed_over = tuple(name for name in dict.fromkeys([*present, *rivals]) if name != longest)
        return TextColumn(longest, passed_over=passed_over)

    is_publisher = usual == "source" and holds_labels and not is_paired_with_target
    if is_publisher and any(words >= usual_words for name, words in mean_words.items() if name != usual):
        return TextColumn(names[0])  # The file has no documents, and reading it will say so.
    min_words = _MAX_LABEL_WORDS / 2 if usual in VAGUE_FIELDS else max(usual_words, _MAX_LABEL_WORDS)
    passed_over = tuple(name for name in others if name in present or mean_words[name] > min_words)
    return TextColumn(usual, preferred=tuple(names[: names.index(usual)]), passed_over=passed_over)


def _sample_text(value: Any) -> str:
    """Return whatever text a cell holds, only to measure its length."""
    if isinstance(value, list | ConflictingCells):
        return " ".join(map(_sample_text, value))
    return value if isinstance(value, str) else ""


def _count_words(text: str) -> int:
    return len(text.split()) + len(_UNSPACED_WORD.findall(text))
