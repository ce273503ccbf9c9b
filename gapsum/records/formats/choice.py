"""The table of formats, and the choice among them."""

import functools
from collections.abc import Callable, Iterator, Sequence

from gapsum.records.compression import COMPRESSED_SUFFIXES, format_suffix
from gapsum.records.formats.csv import looks_like_table, read_table
from gapsum.records.formats.json import looks_like_json, opens_with_record, read_json, read_json_as_it_comes
from gapsum.records.formats.mail import looks_like_mail, read_mail
from gapsum.records.formats.parquet import read_parquet
from gapsum.records.formats.plain import read_plain
from gapsum.records.formats.workbook import read_workbook
from gapsum.records.source import HEAD_BYTES, Source
from gapsum.records.types import Record, Rejected

# The second argument names the columns that the caller looks for, in order of preference.
Reader = Callable[[Source, Sequence[str]], Iterator[Record | Rejected]]

_read_csv = functools.partial(read_table, separator=",")
_read_tsv = functools.partial(read_table, separator="\t")

_BY_MAGIC: dict[bytes, Reader] = {b"PAR1": read_parquet, b"PK\x03\x04": read_workbook}
BY_SUFFIX: dict[str, Reader] = {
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
    ".txt": read_plain,
    ".text": read_plain,
    ".md": read_plain,
}


def choose_reader(source: Source, wanted: Sequence[str]) -> Reader:
    """Content comes before the name, since data sets ship JSON Lines as `.txt` and as bare `.gz`."""
    if source.is_pipe and opens_with_record(source, wanted):
        return read_json_as_it_comes
    for magic, reader in _BY_MAGIC.items():
        if source.stored.peek(len(magic)) == magic:
            return reader
    named = BY_SUFFIX.get(format_suffix(source.path), read_plain)
    if named is read_parquet and not source.path.lower().endswith(COMPRESSED_SUFFIXES):
        return named
    head = source.text.peek(HEAD_BYTES)
    if looks_like_json(head):
        return read_json
    if source.reading == 1:
        named = read_plain if named is read_mail else named
    elif named is read_plain and looks_like_mail(head):
        return read_mail
    if named is read_workbook:  # Some programs export a text table under this name.
        return _read_csv
    return _read_tsv if named is read_plain and looks_like_table(head, wanted, source.reading) else named
