"""Reads documents to summarize: every row of some files, with or without references, and where it came from."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from finetune.data.dataset import read_test_split
from gapsum.io import storage
from gapsum.io.folder import file_job_folder
from gapsum.labelled.catalog import find_known_dataset
from gapsum.labelled.rows import InputSettings, LabelledExample, RawRow, RowReader
from gapsum.labelled.source import list_data_files
from gapsum.labelled.split_files import format_paths, group_files, holds_rows, read_group, relative_path
from gapsum.records import STDIN, Rejected, fold_name, format_suffix, record_id
from gapsum.records.in_memory import to_json_type
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once

_ONE_DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".eml")


@dataclass(frozen=True)
class InputExample:
    """This is an example of the input, with its origin and all the columns of its record."""

    example: LabelledExample
    file: str  # The path is relative if the user gave a relative one.
    line: int | None
    fields: Mapping[str, Any]

    def value(self, column: str) -> Any:
        """Return a column's cell in a form that JSON can hold, or None if the record lacks that column."""
        return as_json(self.fields.get(column, self.fields.get(fold_name(column))))


def as_json(value: Any) -> Any:
    """Return a cell of any file format in a form that JSON can hold."""

    def convert(item: Any) -> Any:
        return float(item) if isinstance(item, float) else to_json_type(item)  # orjson refuses subclasses of float.

    try:
        return orjson.loads(orjson.dumps(value, default=convert))
    except TypeError:  # The value holds an integer beyond 64 bits, or a lone surrogate.
        return _without_surrogates(str(value))


def read_labelled(path: str, settings: InputSettings) -> Iterator[LabelledExample]:
    """Yield every row of a file, folder, pattern or "-", or a known set's test split. A bad record raises."""
    for item in scan_documents([path], settings):
        if isinstance(item, Rejected):
            raise item.error()
        yield item.example


def scan_documents(
    paths: Sequence[str],
    settings: InputSettings,
    *,
    id_field: str | None = None,
    kept: Sequence[str] = (),
    out: str | None = None,
) -> Iterator[InputExample | Rejected]:
    """Yield each row of the inputs, or the reason why it is bad.

    `kept` are further columns that the caller will read. `out` is the file of a job that can set bad rows aside: its
    own files are no input, and a row without text is only rejected.
    """
    reader = RowReader(
        settings,
        requires_summaries=False,
        extra_columns=[fold_name(name) for name in (id_field, *kept) if name],
        skips_rows_without_text=out is not None,
    )
    # All inputs are listed first, so that a mistyped path is found at once.
    files_by_input = [None if find_known_dataset(path) else _input_files(path, out) for path in paths]
    row_number = 0
    for position, (path, files) in enumerate(zip(paths, files_by_input, strict=True)):
        if files is None:
            yield from (InputExample(example, redact(path), None, {}) for example in read_test_split(path, settings))
            continue
        root = storage.absolute(path)
        is_only_file = len(paths) == 1 and files == [root]
        for group in group_files(files):
            file = _path_as_given(group[0], path)
            # Among several files, one that is a single document has its name as its id. That name is shortened only
            # in the first folder, since a later folder could have the same names.
            has_name_as_id = format_suffix(file) in _ONE_DOCUMENT_SUFFIXES and not is_only_file
            name = relative_path(group[0], root) if position == 0 and group[0].startswith(f"{root}/") else file
            rows = read_group(group, reader)
            if has_name_as_id and out:
                rows = _reject_unreadable_file(rows, group[0])
            for index, row in enumerate(rows):
                row_number += 1
                if isinstance(row, Rejected):
                    yield row
                    continue
                default_id = str(row_number)
                if has_name_as_id and row.fields:
                    default_id = name if index == 0 else f"{name}:{row.line}"
                yield _with_id(row, file, default_id, id_field)


def _input_files(path: str, out: str | None) -> list[str]:
    """Return the files of one input, without the job's own `out`, and tell the user which others are left out."""
    named, inside = ([STDIN], []) if path == STDIN else list_data_files(path)
    if out:
        out_path, job_folder = storage.absolute(out), file_job_folder(out)
        direct_inputs = [path, *named] if len(named) == 1 else [path]
        if os.path.realpath(out_path) in map(os.path.realpath, direct_inputs):
            raise GapsumError(f"{out} is an input of this command. Choose another --out.")

        def is_input(file: str) -> bool:
            return file != out_path and not file.startswith(f"{job_folder}/")

        named, inside = list(filter(is_input, named)), list(filter(is_input, inside))
    files = sorted([*named, *filter(holds_rows, inside)])
    if left_out := sorted({*inside} - {*files}):
        names = format_paths(left_out, storage.absolute(path))
        if not files:
            raise GapsumError(f"{path} has no file of documents, only {names}.")
        say_once(f"{path}: left out, as not data files by name: {names}.")
    return files


def _path_as_given(file: str, argument: str) -> str:
    """Return the path of a file as the user would write it: relative, if the argument that led to it was."""
    if argument == STDIN or storage.is_remote(argument) or os.path.isabs(argument):
        return redact(file)
    return os.path.relpath(file)


def _reject_unreadable_file(rows: Iterator[RawRow | Rejected], file: str) -> Iterator[RawRow | Rejected]:
    """Yield the rows of a file that is one document, or a rejection if it cannot be read, so that a job goes on."""
    try:
        first_rows = list(itertools.islice(rows, 1))
    except GapsumError as error:
        if error.exit_code != GapsumError.exit_code:  # A passing fault says nothing about the file.
            raise
        yield Rejected(file, 1, str(error).rstrip("."))
    else:
        yield from itertools.chain(first_rows, rows)


def _with_id(row: RawRow, file: str, default_id: str, id_field: str | None) -> InputExample | Rejected:
    """Return the row as an example with an id, and tell the user of any choice of its columns."""
    for note in row.choices:
        say_once(note)
    if id_field:
        id = record_id(row.fields, [fold_name(id_field)])
        if not id:
            return Rejected(row.file, row.line or 1, f"there is no value in '{id_field}', which --id-field names")
    else:
        id = row.id or default_id
    # A file's name need not be UTF-8.
    example = LabelledExample(_without_surrogates(id), row.document, row.references)
    return InputExample(example, _without_surrogates(file), row.line, row.fields)


def _without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
