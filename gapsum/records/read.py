"""Reading one file, strictly or with room for a few bad records."""

from collections.abc import Iterator, Sequence

from gapsum.records.columns import NoTextError, as_text, text_column, text_names
from gapsum.records.formats.choice import choose_reader
from gapsum.records.formats.parquet import read_parquet
from gapsum.records.formats.plain import decoded_lines
from gapsum.records.source import open_source
from gapsum.records.types import Document, Record, Rejected, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

_HOPELESS_RECORDS = 1000  # A file that opens with this many records and no text is not read to its end.


def read_records(path: str) -> Iterator[Record]:
    """The records of a file, with all their columns. The first bad one raises GapsumError."""
    for item in scan_records(path, ()):
        if isinstance(item, Rejected):
            raise item.error()
        yield item


def scan_records(path: str, header_names: Sequence[str], *, one_column: bool = False) -> Iterator[Record | Rejected]:
    """Every record, or why it is bad. `header_names` help to find a table's header.

    With `one_column`, Parquet gives only the first of them that it has, and is spared reading the others.
    """
    with open_source(path) as source:
        reader = choose_reader(source, header_names)
        yield from reader(source, () if reader is read_parquet and not one_column else header_names)


def read_lines(path: str) -> Iterator[str]:
    """Every line of a file, blank ones too, without its end. The first bad one raises GapsumError."""
    with open_source(path) as source:
        for line in decoded_lines(source):
            if isinstance(line, Rejected):
                raise line.error()
            yield line


def read_documents(
    path: str, text_field: str | None = None, others: Sequence[str] = ()
) -> Iterator[Document | Rejected]:
    """The text of each record, or why it has none. Raises GapsumError if the file is cut off or over 1% is bad."""
    count = bad = 0
    first_bad: Rejected | None = None
    has_text = False
    for item in _documents(path, text_names(text_field), others):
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


def _documents(path: str, names: tuple[str, ...], others: Sequence[str]) -> Iterator[Document | Rejected]:
    settled = False
    for item in scan_records(path, names, one_column=not others):
        if isinstance(item, Rejected):
            yield item
            continue
        try:
            name = text_column(item.fields, names)
            if not settled:  # A later record that lacks this column must not fall back on a lesser one.
                names, settled = names[: names.index(name) + 1], True
            text = as_text(item.fields[name], name)
        except NoTextError as error:
            yield Rejected(path, item.line, str(error))
        else:
            values = tuple(as_text(str(item.fields.get(other) or ""), other) for other in others) if others else ()
            yield Document(text, path, item.line, values)
