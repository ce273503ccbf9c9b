"""Reads one file as records, documents or lines. The reader for its format is chosen here."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence

from gapsum.records.columns import (
    MORE_TEXT_FIELDS,
    NoTextError,
    TextColumn,
    as_text,
    column_choice_note,
    column_text,
    text_column_names,
    with_text_column,
)
from gapsum.records.compression import COMPRESSED_SUFFIXES, format_suffix
from gapsum.records.formats.csv import looks_like_table, read_table
from gapsum.records.formats.json import (
    looks_like_json,
    pipe_opens_with_record,
    read_json,
    read_json_pipe,
)
from gapsum.records.formats.mail import holds_mail, read_mail
from gapsum.records.formats.parquet import read_parquet
from gapsum.records.formats.workbook import read_workbook
from gapsum.records.input_file import UTF_8, InputFile, open_input
from gapsum.records.types import Document, Record, Rejected, Undecodable, format_location
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, say_once, warn

Reader = Callable[[InputFile, Sequence[str]], Iterator[Record | Rejected]]

# A file that opens with this many records and no text is not read to its end.
_MAX_RECORDS_WITHOUT_TEXT = 1000
_MAX_FILES_TRIED = 50

# A plain text file of up to this size is one document.
_ONE_DOCUMENT_BYTES = 1_000_000
# Fewer blank lines than this in the first megabyte are strays, and do not separate documents.
_MIN_PARAGRAPH_BREAKS = 10
_PARAGRAPH_BREAK = re.compile(rb"\n\s*\n(?=\s*\S)")
# An unreadable line counts as this long, so that a paragraph of such lines cannot grow without end.
_BAD_LINE_BYTES = _ONE_DOCUMENT_BYTES // 100


def read_records(path: str, wanted: Sequence[str] = (), *, encoding: str = UTF_8) -> Iterator[Record]:
    """Yield the records of a file with all their columns, and raise GapsumError at the first bad one."""
    for item in scan_records(path, wanted, encoding=encoding):
        if isinstance(item, Rejected):
            raise item.error()
        yield item


def scan_records(
    path: str, wanted: Sequence[str], *, text_only: bool = False, encoding: str = UTF_8
) -> Iterator[Record | Rejected]:
    """Yield every record of a file, or the reason why it is bad.

    `wanted` are the columns that the caller looks for, which help to find a table's header. With `text_only`, Parquet
    does not read the columns that cannot be the text.
    """
    with open_input(path, encoding) as file:
        reader = choose_reader(file, wanted)
        if reader is read_parquet and not text_only:
            wanted = ()
        yield from reader(file, wanted)


def read_lines(path: str, *, encoding: str = UTF_8) -> Iterator[str]:
    """Yield every line of a file, blank ones too, without its end. Raise GapsumError at the first bad one."""
    with open_input(path, encoding) as file:
        for line in file.lines():
            if isinstance(line, Rejected):
                raise line.error()
            yield line


def scan_texts(
    path: str, text_field: str | None, *, first: tuple[str, ...] = (), text_only: bool = False, encoding: str = UTF_8
) -> Iterator[tuple[Record | Rejected, TextColumn]]:
    """Yield every record, or the reason why it is bad, with the file's text column.

    `first` are columns that the caller prefers to the usual ones. If there was a choice, the user is told of it.
    """
    names = text_column_names(text_field)
    items = scan_records(path, names, text_only=text_only, encoding=encoding)
    if text_field is None:
        names = (*first, *names, *MORE_TEXT_FIELDS)
    announced = None
    for item, column in with_text_column(items, names):
        if column is not announced:
            announced = column
            say_once(column_choice_note("Documents", column.name, column.passed_over, "--text-field"))
        yield item, column


def read_documents(
    path: str, text_field: str | None = None, others: Sequence[str] = (), *, encoding: str = UTF_8
) -> Iterator[Document | Rejected]:
    """Yield the text of each record, with the columns `others`, or the reason why it has none.

    Raises GapsumError if the file is cut off, if over 1% of its records are bad, or if the first 1,000 have no text.
    """
    count = bad_count = 0
    example: Rejected | None = None  # The bad record that a message names.
    has_text = False
    for item in _scan_documents(path, text_field, others, encoding):
        count += 1
        if isinstance(item, Rejected):
            bad_count += 1
            # A wrong encoding is named before any other fault, since it may be the cause of the others.
            if example is None or (isinstance(item, Undecodable) and not isinstance(example, Undecodable)):
                example = item
        elif not has_text:
            has_text = bool(item.text.strip())
        if count == _MAX_RECORDS_WITHOUT_TEXT and not has_text:
            cause = f"Line {example.line}: {example.reason}" if example else "Check --text-field"
            raise GapsumError(f"{format_location(path)}: none of the first {count:,} records has any text. {cause}.")
        yield item
    if example and bad_count * 100 > count:
        raise GapsumError(
            f"{format_location(path, example.line)}: {example.reason}. Bad records in this file: {bad_count:,} of "
            f"{count:,}, and at most 1% are skipped. Mend the file or leave it out."
        )
    if count and not has_text:
        warn(f"{format_location(path)}: the text of every record is empty.")


def _scan_documents(
    path: str, text_field: str | None, others: Sequence[str], encoding: str
) -> Iterator[Document | Rejected]:
    for item, column in scan_texts(path, text_field, text_only=not others, encoding=encoding):
        if isinstance(item, Rejected):
            yield item
            continue
        try:
            text = column_text(item.fields, column.of(item.fields))
        except NoTextError as error:
            yield Rejected(path, item.line, str(error))
        else:
            values = tuple(as_text(str(item.fields.get(name) or ""), name) for name in others) if others else ()
            yield Document(text, path, item.line, values)


def announce_text_columns(paths: Sequence[str], text_field: str | None, *, encoding: str = UTF_8) -> None:
    """Tell the user which columns are read, in up to 50 local files spread over `paths`.

    This is for a job whose workers do the reading, since nobody sees their messages.
    """
    if text_field is not None:
        return
    step = len(paths) // _MAX_FILES_TRIED + 1
    for path in filter(os.path.isfile, paths[::step]):
        with contextlib.suppress(GapsumError):  # The job reports the error when it gets to that file.
            next(scan_texts(path, None, text_only=True, encoding=encoding), None)


# Plain text, which is any file that has no other format


def read_plain_text(file: InputFile, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    """Read a small file as one document, and a large one as a document for each paragraph or each line."""
    head = file.text.peek(_ONE_DOCUMENT_BYTES + 1)
    is_divided = len(head) > _ONE_DOCUMENT_BYTES
    is_divided_by_line = is_divided and len(_PARAGRAPH_BREAK.findall(head)) < _MIN_PARAGRAPH_BREAKS
    if is_divided:
        rule = "each line is a document" if is_divided_by_line else "blank lines separate its documents"
        say(f"{format_location(file.path)} is plain text of over 1 MB: {rule}.")
    lines: list[str | Rejected] = []
    first_line = size = 0
    for number, line in enumerate(file.lines(), 1):
        is_blank = isinstance(line, str) and not line.strip()
        if not lines:
            if is_blank:
                continue
            first_line = number
        lines.append(line)
        size += len(line) + 1 if isinstance(line, str) else _BAD_LINE_BYTES
        if is_divided and (is_divided_by_line or is_blank or size > _ONE_DOCUMENT_BYTES):
            yield _join_lines(lines, file.path, first_line)
            lines, size = [], 0
    if lines:
        yield _join_lines(lines, file.path, first_line)


def _join_lines(lines: list[str | Rejected], path: str, first_line: int) -> Record | Rejected:
    """Return the document that the lines make up, or the first bad line."""
    texts = []
    for line in lines:
        if isinstance(line, Rejected):
            return line
        texts.append(line.rstrip())
    text = "\n".join(texts).rstrip("\x1a").strip()  # DOS programs end a file with Ctrl-Z.
    return Record({"text": text}, path, first_line)


# The choice among the formats

_read_csv = functools.partial(read_table, separator=",")
_read_tsv = functools.partial(read_table, separator="\t")

_READERS_BY_MAGIC: dict[bytes, Reader] = {b"PAR1": read_parquet, b"PK\x03\x04": read_workbook}
READERS_BY_SUFFIX: dict[str, Reader] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".parquet": read_parquet,
    ".csv": _read_csv,
    ".tsv": _read_tsv,
    ".xlsx": read_workbook,
    ".eml": read_mail,
    ".mbox": read_mail,
    ".mbx": read_mail,
    ".txt": read_plain_text,
    ".text": read_plain_text,
    ".md": read_plain_text,
}


def choose_reader(file: InputFile, wanted: Sequence[str]) -> Reader:
    """Choose by the content first and the name second, since data sets ship JSON Lines as `.txt` and as bare `.gz`."""
    if file.is_pipe and pipe_opens_with_record(file, wanted):
        return read_json_pipe
    for magic, reader in _READERS_BY_MAGIC.items():
        if file.stored.peek(len(magic)) == magic:
            return reader
    reader = READERS_BY_SUFFIX.get(format_suffix(file.path), read_plain_text)
    if reader is read_parquet and not file.path.lower().endswith(COMPRESSED_SUFFIXES):
        return reader  # It will say how the file is damaged.
    if reader is read_plain_text and holds_mail(file):
        reader = read_mail
    if reader is read_mail:
        file.encoding = UTF_8  # Each message declares its own charset, so its bytes must stay as they are.
    if looks_like_json(file.head):
        return read_json
    if reader is read_workbook:  # Some programs export a text table under the name .xlsx.
        return _read_csv
    if reader is read_plain_text and looks_like_table(file.head, wanted):
        return _read_tsv
    return reader
