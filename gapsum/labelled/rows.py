"""Reads labelled rows from tables and from line-parallel files, and declares the flags that say how."""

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
    UTF_8,
    Mail,
    NoTextError,
    Record,
    Rejected,
    as_text,
    cell_items,
    cell_text,
    column_choice_note,
    encoding_setting,
    fold_name,
    format_columns,
    is_pipe,
    read_lines,
    record_id,
    scan_records,
    with_text_column,
)
from gapsum.runtime.errors import GapsumError

SPLITS = ("train", "validation", "test")

# The usual names of the column of documents, in order of preference.
DOCUMENT_FIELDS = (*dict.fromkeys(["document", *TEXT_FIELDS]), *MORE_TEXT_FIELDS)
# In a row of `summarize`, this column says why the prediction is no label to learn from.
PROBLEM_FIELD = "problem"
_SENTENCE_TAG = re.compile(r"<S> ?| ?</S>")


@dataclass(frozen=True)
class LabelledExample:
    """A labelled example is a document with its reference summaries."""

    id: str
    document: str
    references: tuple[str, ...]  # The first is the training target.
    row: int | None = field(default=None, compare=False)  # Its index in a prepared set.
    subject: str = field(default="", compare=False)  # The subject of a message in a table, whatever its summary is.


def column_setting(contents: str, **rules: Any) -> Any:
    """Declare `--document-field` or `--summary-field` in a command's settings."""
    return setting(f"the column of the {contents}, if it has no usual name", None, metavar="NAME", **rules)


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """These settings say how labelled rows are read."""

    # A run compares its data set's fingerprint when it is continued, and a `summarize` job compares its rows.
    encoding: str = encoding_setting(may_change=True)
    document_field: str | None = column_setting("documents", topic="Columns")
    summary_field: str | None = column_setting("reference summaries")


@dataclass(slots=True)
class RawRow:
    """A raw row is what a reader found in a file. It may lack an id, a document or references."""

    id: str | None
    document: str
    references: tuple[str, ...]
    file: str
    line: int | None = None
    split: str | None = None  # This is set where a known set assigns single rows to splits.
    # The remaining fields are set only for a row of a table.
    document_column: str | None = None
    summary_column: str | None = None
    choices: tuple[str, ...] = ()  # A line for the user on each column that was chosen among several.
    is_mail: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FileGroup:
    """These files are read together, by calling `read`."""

    split: str | None  # None if the files belong to no split, or if each row has its own.
    files: tuple[str, ...]
    read: Callable[[], Iterator[RawRow | Rejected]]


class RowReader:
    """Reads the documents and summaries of a table in any format, or of line-parallel files."""

    def __init__(
        self,
        settings: InputSettings,
        *,
        requires_summaries: bool = True,
        is_known_set: bool = False,
        extra_columns: Sequence[str] = (),
        skips_rows_without_text: bool = False,
    ) -> None:
        """`extra_columns` are those that the caller reads itself.

        With `skips_rows_without_text`, a row that has no column of text at all is rejected, and is not an error.
        """
        document = fold_name(settings.document_field or "")
        summary = fold_name(settings.summary_field or "")
        if document and document == summary:
            raise GapsumError(f"--document-field and --summary-field both name '{document}'. Name two columns.")
        self._document_names = [document] if document else [name for name in DOCUMENT_FIELDS if name != summary]
        self._summary_names = [summary] if summary else [name for name in SUMMARY_FIELDS if name != document]
        self._has_summary_flag = bool(summary)
        self._requires_summaries = requires_summaries
        self._extra_columns = extra_columns
        self._skips_rows_without_text = skips_rows_without_text
        # The known sets are published in UTF-8, and a list in them holds the sentences of one summary.
        self._encoding = UTF_8 if is_known_set else settings.encoding
        self._lists_are_sentences = is_known_set

    def read_table(self, path: str) -> Iterator[RawRow | Rejected]:
        """Yield each row of a file of records.

        A file keeps to the columns that it begins with: a row that lacks one does not fall back on another.
        """
        wanted = [*self._document_names, *self._summary_names, *self._extra_columns]
        records = scan_records(path, wanted, encoding=self._encoding)
        with_columns = with_text_column(records, self._document_names, self._summary_names, is_pipe=is_pipe(path))
        noted_column = None
        summary_column: str | None = None
        document_note = summary_note = ""
        for record, column in with_columns:
            if isinstance(record, Rejected):
                yield record
                continue
            if column is not noted_column:
                noted_column = column
                document_note = column_choice_note("Documents", column.name, column.passed_over, "--document-field")
            if column.name not in record.fields:
                rejected = _missing_column(record, column.name, "document")
                if not self._skips_rows_without_text or not record.fields.keys().isdisjoint(self._document_names):
                    raise rejected.error()
                yield rejected
                continue
            if summary_column is None and (present := [name for name in self._summary_names if name in record.fields]):
                summary_column = present[0]
                summary_note = column_choice_note("Summaries", summary_column, present[1:], "--summary-field")
            if summary_column not in record.fields and not self._may_lack_summary(column.name, summary_column):
                raise _missing_column(record, summary_column or self._summary_names[0], "summary").error()
            choices = tuple(note for note in (document_note, summary_note) if note)
            yield self._row(record, column.name, summary_column, choices)

    def read_parallel(self, source: str, target: str | None = None) -> Iterator[RawRow]:
        """Yield a row for every line, blank or not. Line N of `target` is the summary of line N of `source`."""
        documents = read_lines(source, encoding=self._encoding)
        summaries = read_lines(target, encoding=self._encoding) if target else ()
        pairs = itertools.zip_longest(documents, summaries)
        for number, (document, summary) in enumerate(pairs, 1):
            if target and (document is None or summary is None):
                fewer, more = number - 1, number + sum(1 for _ in pairs)
                source_lines, target_lines = (fewer, more) if document is None else (more, fewer)
                raise GapsumError(
                    f"{source} has {source_lines:,} lines and {target} has {target_lines:,}, so they cannot be paired. "
                    "Keep each document and each summary on one line, and look for a blank line at the end."
                )
            document = as_text(document, "").strip()
            summary = as_text(summary or "", "").strip()
            # A message about an empty summary should name the file that lacks it.
            file = target if target and not summary else source
            yield RawRow(None, document, (summary,) if summary else (), file, number)

    def _may_lack_summary(self, document_column: str, summary_column: str | None) -> bool:
        if self._requires_summaries:
            return document_column == "selftext_without_tldr"  # In Reddit TIFU, a post without a summary lacks the key.
        # A --summary-field that no row has had so far is probably misspelt.
        return summary_column is not None or not self._has_summary_flag

    def _row(
        self, record: Record, document_column: str, summary_column: str | None, choices: tuple[str, ...]
    ) -> RawRow | Rejected:
        fields = record.fields
        try:
            document = _text(fields[document_column], document_column)
            references = self._references(fields.get(summary_column), summary_column) if summary_column else ()
        except NoTextError as error:
            return Rejected(record.file, record.line, str(error))
        if summary_column == "prediction" and fields.get(PROBLEM_FIELD):
            references = ()
        return RawRow(
            id=record_id(fields),
            document=document,
            references=references,
            file=record.file,
            line=record.line,
            document_column=document_column,
            summary_column=summary_column,
            choices=choices,
            is_mail=isinstance(record, Mail),
            fields=fields,
        )

    def _references(self, value: Any, name: str) -> tuple[str, ...]:
        """Return the summaries in a cell of the column `name`, without empty ones."""
        if name == "abstract_text":  # arXiv and PubMed have a list of tagged sentences.
            texts = [_SENTENCE_TAG.sub("", _text(value, name))]
        elif _is_tokenized(value) or (isinstance(value, list) and self._lists_are_sentences):
            texts = [_text(value, name)]
        elif name == "target" and isinstance(value, int | float) and not self._has_summary_flag:
            # This is a class label. `_text` refuses it where summaries are required, since it cannot be trained on.
            texts = [_text(value, name)] if self._requires_summaries else []
        else:
            texts = [cell_text(item, name) for item in cell_items(value, name)]
        return tuple(filter(None, map(str.strip, texts)))


def _missing_column(record: Record, name: str, role: str) -> Rejected:
    cause = f"there is no column '{name}' (found: {format_columns(record.fields)})"
    return Rejected(record.file, record.line, f"{cause}. Name the column of the {role} with --{role}-field, or add it")


def _is_tokenized(value: Any) -> bool:
    """Tell whether a cell has PreSumm's form: a list of sentences, each a list of words."""
    return isinstance(value, list) and all(
        isinstance(sentence, list) and all(isinstance(word, str) for word in sentence) for sentence in value
    )


def _text(value: Any, name: str) -> str:
    """Return a cell as text. A missing value is empty, and a list gives a line for each sentence."""
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    if _is_tokenized(value):
        value = [" ".join(words) for words in value]
    return as_text(value, name)
