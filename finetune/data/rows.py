"""Labelled rows: their columns, and reading them from tables and from line-parallel files."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gapsum.commands.settings import Settings, setting
from gapsum.records import (
    TEXT_FIELDS,
    NoTextError,
    Record,
    Rejected,
    as_text,
    fold,
    listed_columns,
    place,
    read_lines,
    scan_records,
)
from gapsum.runtime.errors import GapsumError

SPLITS = ("train", "validation", "test")

# Each in order of preference.
DOCUMENT_FIELDS = (*dict.fromkeys(["document", *TEXT_FIELDS]), "selftext_without_tldr", "dialogue", "src", "source")
SUMMARY_FIELDS = (
    *("summary", "summaries", "highlights", "abstract", "abstract_text", "subject_line", "tldr", "headline"),
    *("reference", "references", "tgt", "target"),
)
_ID_FIELDS = ("id", "article_id", "bill_id", "external_id", "publication_number")
_SENTENCE_TAG = re.compile(r"<S> ?| ?</S>")


@dataclass(frozen=True)
class Labelled:
    """A document with its reference summaries."""

    id: str
    document: str
    references: tuple[str, ...]  # The first is the training target.
    row: int | None = field(default=None, compare=False)  # Its place in a prepared set.


@dataclass(frozen=True, kw_only=True)
class ColumnSettings(Settings):
    """The settings of every command that reads labelled rows."""

    document_field: str | None = setting(
        "the column of the documents, if it has no usual name", None, metavar="NAME", topic="Columns"
    )
    summary_field: str | None = setting(
        "the column of the reference summaries, if it has no usual name", None, metavar="NAME"
    )


@dataclass(slots=True)
class LabelledRow:
    """A row as it was read: it may lack an id, a document or references."""

    id: str | None
    document: str
    references: tuple[str, ...]
    file: str
    line: int | None = None
    split: str | None = None  # Where a list assigns single rows to splits.
    columns: tuple[str, str | None] | None = None


@dataclass(frozen=True)
class Part:
    """Files that are read together. `split` is None if they have none, or if each row has its own."""

    split: str | None
    files: tuple[str, ...]
    read: Callable[[], Iterator[LabelledRow | Rejected]]


class TableReader:
    """Reads any file of records. Without `labelled`, the summary column is optional."""

    def __init__(self, columns: ColumnSettings, *, labelled: bool = True, lists_are_sentences: bool = False) -> None:
        document, summary = (name and fold(name) for name in (columns.document_field, columns.summary_field))
        if document and document == summary:
            raise GapsumError(f"--document-field and --summary-field both name '{document}'. Name two columns.")
        self._documents = [document] if document else [name for name in DOCUMENT_FIELDS if name != summary]
        self._summaries = [summary] if summary else [name for name in SUMMARY_FIELDS if name != document]
        self._labelled, self._summary_named, self._lists_are_sentences = labelled, bool(summary), lists_are_sentences

    def __call__(self, path: str) -> Iterator[LabelledRow | Rejected]:
        # A file keeps to the columns that it begins with: a row that lacks one must not fall back on another.
        document: str | None = None
        summary: str | None = None
        for record in scan_records(path, [*self._documents, *self._summaries]):
            if isinstance(record, Rejected):
                yield record
                continue
            if document not in record.fields:
                document = _column(record, [document] if document else self._documents, "document")
            if summary is None:
                summary = next((name for name in self._summaries if name in record.fields), None)
            # In Reddit TIFU, a post without a summary may lack the key.
            optional = document == "selftext_without_tldr" if self._labelled else summary or not self._summary_named
            if summary not in record.fields and not optional:
                _column(record, [summary] if summary else self._summaries, "summary")
            assert document is not None
            yield self._row(record, document, summary)

    def _row(self, record: Record, document: str, summary: str | None) -> LabelledRow | Rejected:
        fields = record.fields
        try:
            text = _text(fields[document], document)
            references = self._references(fields.get(summary), summary) if summary else ()
        except NoTextError as error:
            return Rejected(record.file, record.line, str(error))
        given = next((fields[name] for name in _ID_FIELDS if name in fields), None)
        given = as_text(str(given), "id").strip() if given is not None else None
        return LabelledRow(given or None, text, references, record.file, record.line, columns=(document, summary))

    def _references(self, value: Any, name: str) -> tuple[str, ...]:
        if name == "abstract_text":  # arXiv and PubMed: a list of tagged sentences.
            texts = [_SENTENCE_TAG.sub("", _text(value, name))]
        elif isinstance(value, list) and not self._lists_are_sentences and not _is_tokenized(value):
            texts = [_text(item, name) for item in value]
        elif isinstance(value, int | float) and not self._labelled and not self._summary_named:
            texts = []  # A class label in a column such as `target`.
        else:
            texts = [_text(value, name)]
        return tuple(filter(None, map(str.strip, texts)))


def _column(record: Record, names: Sequence[str], role: str) -> str:
    for name in names:
        if name in record.fields:
            return name
    raise GapsumError(
        f"{place(record.file, record.line)}: there is no column '{names[0]}' (found: {listed_columns(record.fields)}). "
        f"Name the column of the {role} with --{role}-field, or add it."
    )


def _is_tokenized(value: Any) -> bool:
    """PreSumm's form: a list of sentences, each a list of words."""
    return isinstance(value, list) and all(
        isinstance(sentence, list) and all(isinstance(word, str) for word in sentence) for sentence in value
    )


def _text(value: Any, name: str) -> str:
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    return as_text([" ".join(words) for words in value] if _is_tokenized(value) else value, name)


def read_parallel(source: str, target: str | None) -> Iterator[LabelledRow]:
    """A row for every line, blank or not. Line N of `target` is the summary of line N of `source`."""
    lines = itertools.zip_longest(read_lines(source), read_lines(target) if target else ())
    for number, (document, summary) in enumerate(lines, 1):
        if target and (document is None or summary is None):
            counts = [number - 1, number + sum(1 for _ in lines)]
            in_source, in_target = counts if document is None else reversed(counts)
            raise GapsumError(
                f"{source} has {in_source:,} lines and {target} has {in_target:,}, so they cannot be paired. "
                "Keep each document and each summary on one line, and look for a blank line at the end."
            )
        document, summary = as_text(document, "").strip(), as_text(summary or "", "").strip()
        # A message about an empty summary should name the file that lacks it.
        yield LabelledRow(
            None, document, (summary,) if summary else (), target if target and not summary else source, number
        )
