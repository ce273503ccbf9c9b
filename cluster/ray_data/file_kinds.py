"""Tells what kind of file an input is, for a job that must read the files of some kinds again.

Batches are cut by size. If a file gives other text than it did, the finished batches no longer end where the missing
ones begin, and going on would lose or double documents.
"""

import codecs
from collections.abc import Collection
from enum import StrEnum

from gapsum.records import (
    MAX_RECORD_BYTES,
    TEXT_FIELDS,
    Record,
    format_suffix,
    has_maildir_name,
    is_mail_file,
    open_stored,
    scan_texts,
)
from gapsum.records.columns import text_column_names
from gapsum.records.compression import Chunks, decompress, read_chunks
from gapsum.records.formats.json import peek_single_object, read_json
from gapsum.records.formats.mail import read_mail
from gapsum.records.formats.parquet import read_parquet
from gapsum.records.formats.workbook import read_workbook
from gapsum.records.input_file import open_input
from gapsum.records.read import choose_reader, read_plain_text
from gapsum.runtime.errors import GapsumError

_HEAD_BYTES = 1 << 16


class FileKind(StrEnum):
    """Names the kinds of input file, as a job's record lists them."""

    WEB_ARCHIVE = "web archive"
    PARQUET = "parquet"
    # JSON Lines, or an array of records.
    JSON_RECORDS = "json records"
    PLAIN_TEXT = "plain text"
    MAIL = "mail"
    # A message whose name ends in what looks like a suffix.
    MAILDIR = "maildir"
    # CSV, TSV, a workbook, or one JSON object.
    TABLE = "table"
    # Text of any format that has no byte-order mark, and does not begin as UTF-8.
    NOT_UTF8 = "not utf-8"
    # A file that the reader refuses.
    UNREADABLE = "unreadable"
    # JSON records or Parquet whose text is not in the first column that has a usual name.
    UNUSUAL_COLUMN = "unusual column"


# The kinds whose text may depend on `--encoding`.
DECODED_KINDS = frozenset(FileKind) - {FileKind.WEB_ARCHIVE, FileKind.PARQUET, FileKind.UNUSUAL_COLUMN}


def mail_kind(path: str) -> FileKind | None:
    """Return the kind of a file that the search of a folder takes for mail, and None for any other."""
    if not is_mail_file(path):
        return None
    return FileKind.MAILDIR if has_maildir_name(path) else FileKind.MAIL


def match_kind(path: str, kinds: Collection[FileKind], text_field: str | None) -> FileKind | None:
    """Return the file's kind if that is among `kinds`, and otherwise None."""
    kind = _file_kind(path, text_field)
    if kind in kinds:
        return kind
    chooses_column = text_field is None and kind in (FileKind.JSON_RECORDS, FileKind.PARQUET)
    if FileKind.UNUSUAL_COLUMN in kinds and chooses_column and _has_unusual_column(path):
        return FileKind.UNUSUAL_COLUMN
    return None


def _file_kind(path: str, text_field: str | None) -> FileKind:
    if format_suffix(path) in (".warc", ".wet"):  # A crawl has too many files to open each.
        return FileKind.WEB_ARCHIVE
    with open_stored(path) as file:
        stored = Chunks(read_chunks(file))
        stored.peek(1)  # An error here, such as an expired signature, says nothing about the kind, and is raised.
        try:
            return _kind_by_content(path, decompress(stored, path), text_field)
        except GapsumError as error:
            if error.exit_code != GapsumError.exit_code:  # Neither does a passing fault.
                raise
            return FileKind.UNREADABLE


def _kind_by_content(path: str, content: Chunks, text_field: str | None) -> FileKind:
    head = content.peek(_HEAD_BYTES)
    if head.startswith(b"WARC/"):
        return FileKind.WEB_ARCHIVE
    if head.startswith(b'{"') and b'}\n{"' in head:  # This saves opening each file of a remote corpus twice.
        return FileKind.JSON_RECORDS
    has_mark = head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_binary_format = head.startswith((b"PAR1", b"PK\x03\x04"))
    # In UTF-16 and UTF-32, every space has a zero byte. UTF-32's little-endian mark begins as UTF-16's does.
    is_wide = head.count(0) > 2 + len(head) // 50
    if head.startswith(codecs.BOM_UTF32_LE) or (is_wide and not has_mark and not is_binary_format):
        return FileKind.NOT_UTF8

    with open_input(path) as file:
        reader = choose_reader(file, text_column_names(text_field))
        if reader is read_json:
            return FileKind.TABLE if peek_single_object(file) else FileKind.JSON_RECORDS
    if reader is read_parquet:
        return FileKind.PARQUET
    if reader is read_mail:  # Each message names its own encoding.
        return FileKind.MAIL
    if reader is not read_workbook and not has_mark and not _begins_as_utf8(content):
        return FileKind.NOT_UTF8
    return FileKind.PLAIN_TEXT if reader is read_plain_text else FileKind.TABLE


def _begins_as_utf8(content: Chunks) -> bool:
    """Return whether the first line that is not ASCII is valid UTF-8, or there is no such line."""
    stream = content.buffered()
    while block := stream.read(1 << 20):
        if block.isascii():
            continue
        block += stream.readline(MAX_RECORD_BYTES)
        first_line = next(line for line in block.splitlines() if not line.isascii())
        try:
            first_line.decode()
        except UnicodeDecodeError:
            return False
        break
    return True


def _has_unusual_column(path: str) -> bool:
    for item, column in scan_texts(path, None, text_only=True):
        if isinstance(item, Record):
            usual_columns = [name for name in TEXT_FIELDS if name in item.fields]
            return usual_columns[:1] != [column.name]
    return False
