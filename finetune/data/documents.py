"""Documents to summarize: every row of some files, with or without references, and where it came from."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from finetune.data.catalog import known_of
from finetune.data.dataset import read_test_split
from finetune.data.in_memory import plain
from finetune.data.rows import ColumnSettings, Labelled, LabelledRow, TableReader
from finetune.data.source import files_of
from finetune.data.split_files import file_groups, holds_rows, named, read_group, relative
from gapsum.io import storage
from gapsum.io.folder import folder_of_file_job
from gapsum.records import STDIN, Rejected, fold, format_suffix, id_of
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once

_ONE_DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".eml")


@dataclass(frozen=True)
class Found:
    example: Labelled
    file: str  # In the user's own terms.
    line: int | None
    fields: Mapping[str, Any]

    def value(self, column: str) -> Any:
        """As JSON can hold it; None where the record lacks it."""
        return as_json(self.fields.get(column, self.fields.get(fold(column))))


def as_json(value: Any) -> Any:
    """Any cell of any format."""
    try:
        return orjson.loads(orjson.dumps(value, lambda it: float(it) if isinstance(it, float) else plain(it)))
    except TypeError:  # An integer beyond 64 bits, or a lone surrogate.
        return str(value).encode(errors="replace").decode()


def read_labelled(path: str, columns: ColumnSettings) -> Iterator[Labelled]:
    """Every row of a file, folder, pattern or "-"; or a known set's test split. A bad record raises."""
    for item in scan_documents([path], columns):
        if isinstance(item, Rejected):
            raise item.error()
        yield item.example


def scan_documents(
    paths: Sequence[str],
    columns: ColumnSettings,
    *,
    id_field: str | None = None,
    kept: Sequence[str] = (),
    out: str | None = None,
) -> Iterator[Found | Rejected]:
    """Each row, or why it is bad. With `out`, the command's own files are no input, and a row may lack its text."""
    further = [fold(name) for name in (id_field, *kept) if name]
    table, number = TableReader(columns, labelled=False, further=further, is_lenient=out is not None), 0
    listed = [None if known_of(path) else input_files(path, out) for path in paths]  # A typo is found at once.
    for position, (path, files) in enumerate(zip(paths, listed, strict=True)):
        if files is None:
            yield from (Found(it, redacted(path), None, {}) for it in read_test_split(path, columns))
            continue
        root = storage.absolute(path)
        for group in file_groups(files):
            is_as_given = path == STDIN or storage.is_remote(path) or os.path.isabs(path)
            file = redacted(group[0]) if is_as_given else os.path.relpath(group[0])
            # Names within a later folder could be those within the first.
            name = relative(group[0], root) if not position and group[0].startswith(f"{root}/") else file
            is_named = format_suffix(file) in _ONE_DOCUMENT_SUFFIXES and (len(paths) > 1 or files != [root])
            rows = read_group(group, table)
            for place, row in enumerate(_or_rejected(rows, group[0]) if is_named and out else rows):
                number += 1
                if isinstance(row, Rejected):
                    yield row
                    continue
                usual = str(number) if not (is_named and row.fields) else f"{name}:{row.line}" if place else name
                yield _found(row, file, usual, id_field)


def _or_rejected(rows: Iterator[LabelledRow | Rejected], file: str) -> Iterator[LabelledRow | Rejected]:
    """For a file that is one record: that it cannot be read is then no reason to end a job."""
    try:
        first = list(itertools.islice(rows, 1))
    except GapsumError as error:
        if error.exit_code != GapsumError.exit_code:
            raise
        yield Rejected(file, 1, str(error).rstrip("."))
    else:
        yield from itertools.chain(first, rows)


def _found(row: LabelledRow, file: str, usual_id: str, id_field: str | None) -> Found | Rejected:
    for note in row.choices:
        say_once(note)
    if not (own := id_of(row.fields, [fold(id_field)]) if id_field else row.id or usual_id):
        return Rejected(row.file, row.line or 1, f"there is no value in '{id_field}', which --id-field names")
    file, own = (it.encode(errors="replace").decode() for it in (file, own))  # A file's name need not be UTF-8.
    return Found(Labelled(own, row.document, row.references), file, row.line, row.fields)


def input_files(path: str, out: str | None = None) -> list[str]:
    given, inside = ([STDIN], []) if path == STDIN else files_of(path)
    if out:
        own = storage.absolute(out)
        if any(os.path.realpath(it) == os.path.realpath(own) for it in (path, *given[: len(given) == 1])):
            raise GapsumError(f"{out} is an input of this command. Choose another --out.")
        given, inside = (
            [it for it in files if it != own and not it.startswith(f"{folder_of_file_job(out)}/")]
            for files in (given, inside)
        )
    files = sorted([*given, *filter(holds_rows, inside)])
    if others := sorted({*inside} - {*files}):
        if not files:
            raise GapsumError(f"{path} has no file of documents, only {named(others, storage.absolute(path))}.")
        say_once(f"{path}: left out, as not data files by name: {named(others, storage.absolute(path))}.")
    return files
