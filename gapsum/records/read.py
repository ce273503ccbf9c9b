"""Reading one file, strictly or with room for a few bad records."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from gapsum.records.columns import MORE_TEXT_FIELDS, NoTextError, as_text, text_in, text_names
from gapsum.records.compression import format_suffix
from gapsum.records.formats.choice import choose_reader
from gapsum.records.formats.json import only_object, read_json
from gapsum.records.formats.parquet import read_parquet
from gapsum.records.formats.plain import decoded_lines, read_plain
from gapsum.records.source import open_source
from gapsum.records.text_column import TextColumn, choice_note, with_text_column
from gapsum.records.types import READING, Document, Record, Rejected, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once, warn

_HOPELESS_RECORDS = 1000  # A file that opens with this many records and no text is not read to its end.
_MOST_FILES_TRIED = 50


def read_records(path: str, header_names: Sequence[str] = ()) -> Iterator[Record]:
    """The records of a file, with all their columns. The first bad one raises GapsumError."""
    for item in scan_records(path, header_names):
        if isinstance(item, Rejected):
            raise item.error()
        yield item


def scan_records(
    path: str, header_names: Sequence[str], *, text_only: bool = False, reading: int = READING
) -> Iterator[Record | Rejected]:
    """Every record, or why it is bad. `header_names` help to find a table's header.

    With `text_only`, Parquet is spared reading the columns that cannot be the text.
    """
    with open_source(path, reading) as source:
        reader = choose_reader(source, header_names)
        yield from reader(source, () if reader is read_parquet and not text_only else header_names)


def read_lines(path: str) -> Iterator[str]:
    """Every line of a file, blank ones too, without its end. The first bad one raises GapsumError."""
    with open_source(path) as source:
        for line in decoded_lines(source):
            if isinstance(line, Rejected):
                raise line.error()
            yield line


def read_documents(
    path: str, text_field: str | None = None, others: Sequence[str] = (), reading: int = READING
) -> Iterator[Document | Rejected]:
    """The text of each record, or why it has none. Raises GapsumError if the file is cut off or over 1% is bad."""
    count = bad = 0
    first_bad: Rejected | None = None
    has_text = False
    for item in _documents(path, text_field, others, reading):
        count += 1
        if isinstance(item, Rejected):
            bad += 1
            first_bad = first_bad or item
        elif not has_text:
            has_text = bool(item.text.strip())
        if count == _HOPELESS_RECORDS and not has_text:
            cause = f"Line {first_bad.line}: {first_bad.reason}" if first_bad else "Check --text-field"
            raise GapsumError(f"{place(path)}: none of the first {count:,} records has any text. {cause}.")
        yield item
    if first_bad and bad * 100 > count:
        raise GapsumError(
            f"{place(path, first_bad.line)}: {first_bad.reason}. Bad records in this file: {bad:,} of {count:,}, "
            "and at most 1% are skipped. Mend the file or leave it out."
        )
    if count and not has_text:
        warn(f"{place(path)}: the text of every record is empty.")


def scan_texts(
    path: str, text_field: str | None, *, first: tuple[str, ...] = (), text_only: bool = False, reading: int = READING
) -> Iterator[tuple[Record | Rejected, TextColumn]]:
    """Every record, or why it is bad, with the file's column of text. That is named if there was a choice.

    `first` are usual names of the caller's own.
    """
    names = text_names(text_field)
    items = scan_records(path, names, text_only=text_only, reading=reading)
    if text_field is None and reading > 1:
        names = (*first, *names, *MORE_TEXT_FIELDS)
    named = None
    for item, column in with_text_column(items, names, by_name=reading == 1):
        if column is not named:
            named = column
            say_once(choice_note("Documents", column.name, column.passed_over, "--text-field"))
        yield item, column


def name_text_columns(paths: Sequence[str], text_field: str | None, reading: int = READING) -> None:
    """For a job whose workers read where nobody hears them: tries local files, spread over `paths`."""
    for path in filter(os.path.isfile, paths[:: len(paths) // _MOST_FILES_TRIED + 1] if text_field is None else ()):
        with contextlib.suppress(GapsumError):  # The job reports it when it gets there.
            next(scan_texts(path, None, text_only=True, reading=reading), None)


def may_have_other_records(path: str, text_field: str | None) -> bool:
    """Tell whether the second edition of the rules may have read the file otherwise than this one does."""
    if format_suffix(path) in (".warc", ".wet"):
        return False
    try:
        with open_source(path) as source:
            reader = choose_reader(source, text_names(text_field))
            return bool(only_object(source)) if reader is read_json else reader not in (read_parquet, read_plain)
    except GapsumError as error:
        if error.exit_code != GapsumError.exit_code:  # A passing fault says nothing about the file.
            raise
        return True


def _documents(path: str, text_field: str | None, others: Sequence[str], reading: int) -> Iterator[Document | Rejected]:
    for item, column in scan_texts(path, text_field, text_only=not others, reading=reading):
        if isinstance(item, Rejected):
            yield item
            continue
        try:
            text = text_in(item.fields, column.of(item.fields))
        except NoTextError as error:
            yield Rejected(path, item.line, str(error))
        else:
            values = tuple(as_text(str(item.fields.get(other) or ""), other) for other in others) if others else ()
            yield Document(text, path, item.line, values)
