"""Parquet."""

from collections.abc import Iterator, Sequence
from typing import Any

from gapsum.records.columns import VAGUE_FIELDS, fold
from gapsum.records.source import NOT_UTF8, Source
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Record, Rejected, place
from gapsum.runtime.errors import GapsumError

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20  # Without a buffer size, pyarrow loads a row group's whole column.


def read_parquet(source: Source, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    import pyarrow
    import pyarrow.parquet

    path = source.path
    if not source.file.seekable():
        raise GapsumError(f"{place(path)} is Parquet, which cannot be read from a stream. Save it to a file first.")
    try:
        file = pyarrow.parquet.ParquetFile(
            source.file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        stored_names = file.schema_arrow.names
        columns = {fold(name): name for name in stored_names}
        present = [name for name in wanted if name in columns]
        if present and source.reading == 1:
            columns = {present[0]: columns[present[0]]}
        elif present and (len(wanted) == 1 or present[0] not in VAGUE_FIELDS):
            columns = {name: columns[name] for name in present}
        for name in columns:
            if name and sum(fold(stored) == name for stored in stored_names) > 1:
                raise GapsumError(f"{place(path)}: two columns are named '{name}'. Rename one of them.")
        number = 0
        for group in range(file.num_row_groups):  # A reader over all groups keeps memory from each.
            for batch in file.iter_batches(_BATCH_ROWS, [group], list(columns.values()), use_threads=False):
                for row in _rows(batch.select(list(columns.values())).rename_columns(list(columns))):
                    number += 1
                    yield Rejected(path, number, row) if isinstance(row, str) else Record(row, path, number)
    except (pyarrow.ArrowException, OSError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise GapsumError(f"{place(path)} is cut off or damaged ({reason}). Copy or download it again.") from error


def _rows(batch: Any) -> list[dict[str, Any] | str]:
    """The fields of each row, or the reason why it is refused."""
    try:
        rows = batch.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [NOT_UTF8 if isinstance(error, UnicodeDecodeError) else f"a value cannot be read ({error})"]
        return [row for index in range(len(batch)) for row in _rows(batch.slice(index, 1))]
    if batch.get_total_buffer_size() <= MAX_RECORD_BYTES:
        return rows
    return [TOO_LARGE if _size(row) > MAX_RECORD_BYTES else row for row in rows]


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value.encode() if isinstance(value, str) else value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 8
