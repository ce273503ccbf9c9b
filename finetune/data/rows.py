"""Labelled rows: their columns, and reading them from tables and from line-parallel files."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gapsum.commands.settings import Settings, setting
from gapsum.records import (
    MORE_TEXT_FIELDS,
    SUMMARY_FIELDS,
    TEXT_FIELDS,
    Mail,
    NoTextError,
    Record,
    Rejected,
    as_text,
    cell_text,
    choice_note,
    fold,
    id_of,
    is_pipe,
    listed_columns,
    read_lines,
    scan_records,
    several,
    with_text_column,
)
from gapsum.runtime.errors import GapsumError

SPLITS = ("train", "validation", "test")

# In order of preference.
DOCUMENT_FIELDS = (*dict.fromkeys(["document", *TEXT_FIELDS]), *MORE_TEXT_FIELDS)
# In a row of `summarize`: why its prediction is no label to learn from.
PROBLEM = "problem"
_SENTENCE_TAG = re.compile(r"<S> ?| ?</S>")


@dataclass(frozen=True)
class Labelled:
    """A document with its reference summaries."""

    id: str
    document: str
    references: tuple[str, ...]  # The first is the training target.
    row: int | None = field(default=None, compare=False)  # Its place in a prepared set.
    subject: str = field(default="", compare=False)  # Of a message in a table, whatever its summary is.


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
    choices: tuple[str, ...] = ()  # A line for the user on each column that was one of several.
    is_mail: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """Files that are read together. `split` is None if they have none, or if each row has its own."""

    split: str | None
    files: tuple[str, ...]
    read: Callable[[], Iterator[LabelledRow | Rejected]]


class TableReader:
    """Reads any file of records. Without `labelled`, the summary column is optional.

    `further` are columns that the caller reads itself. If it `is_lenient`, a row without any text is only rejected.
    """

    def __init__(
        self,
        columns: ColumnSettings,
        *,
        labelled: bool = True,
        lists_are_sentences: bool = False,
        further: Sequence[str] = (),
        is_lenient: bool = False,
    ) -> None:
        self._further, self._is_lenient = further, is_lenient
        document, summary = (name and fold(name) for name in (columns.document_field, columns.summary_field))
        if document and document == summary:
            raise GapsumError(f"--document-field and --summary-field both name '{document}'. Name two columns.")
        self._documents = [document] if document else [name for name in DOCUMENT_FIELDS if name != summary]
        self._summaries = [summary] if summary else [name for name in SUMMARY_FIELDS if name != document]
        self._labelled, self._summary_named, self._lists_are_sentences = labelled, bool(summary), lists_are_sentences

    def __call__(self, path: str) -> Iterator[LabelledRow | Rejected]:
        # A file keeps to the columns that it begins with: a row that lacks one must not fall back on another.
        summary: str | None = None
        chosen, document_note, summary_note = None, "", ""
        records = scan_records(path, [*self._documents, *self._summaries, *self._further])
        for record, column in with_text_column(records, self._documents, self._summaries, is_live=is_pipe(path)):
            if isinstance(record, Rejected):
                yield record
                continue
            if column is not chosen:
                chosen = column
                document_note = choice_note("Documents", column.name, column.passed_over, "--document-field")
            if column.name not in record.fields:
                lack = _no_column(record, column.name, "document")
                if not self._is_lenient or not record.fields.keys().isdisjoint(self._documents):
                    raise lack.error()
                yield lack
                continue
            if summary is None and (present := [name for name in self._summaries if name in record.fields]):
                summary = present[0]
                summary_note = choice_note("Summaries", summary, present[1:], "--summary-field")
            # In Reddit TIFU, a post without a summary may lack the key.
            optional = column.name == "selftext_without_tldr" if self._labelled else summary or not self._summary_named
            if summary not in record.fields and not optional:
                raise _no_column(record, summary or self._summaries[0], "summary").error()
            yield self._row(record, column.name, summary, tuple(filter(None, (document_note, summary_note))))

    def _row(
        self, record: Record, document: str, summary: str | None, choices: tuple[str, ...]
    ) -> LabelledRow | Rejected:
        fields = record.fields
        try:
            text = _text(fields[document], document)
            references = self._references(fields.get(summary), summary) if summary else ()
        except NoTextError as error:
            return Rejected(record.file, record.line, str(error))
        if summary == "prediction" and fields.get(PROBLEM):
            references = ()
        origin = record.file, record.line, None, (document, summary)
        return LabelledRow(id_of(fields), text, references, *origin, choices, isinstance(record, Mail), fields)

    def _references(self, value: Any, name: str) -> tuple[str, ...]:
        if name == "abstract_text":  # arXiv and PubMed: a list of tagged sentences.
            texts = [_SENTENCE_TAG.sub("", _text(value, name))]
        elif _is_tokenized(value) or (isinstance(value, list) and self._lists_are_sentences):
            texts = [_text(value, name)]
        elif name == "target" and isinstance(value, int | float) and not self._summary_named:
            texts = [_text(value, name)] if self._labelled else []  # A class label, which cannot be trained on.
        else:
            texts = [cell_text(item, name) for item in several(value, name)]
        return tuple(filter(None, map(str.strip, texts)))


def _no_column(record: Record, name: str, role: str) -> Rejected:
    lack = f"there is no column '{name}' (found: {listed_columns(record.fields)})"
    return Rejected(record.file, record.line, f"{lack}. Name the column of the {role} with --{role}-field, or add it")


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
