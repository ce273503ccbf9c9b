"""Reads Parquet, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from gapsum.records.columns import VAGUE_FIELDS, fold_name
from gapsum.records.input_file import InputFile
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Record, Rejected, format_location
from gapsum.runtime.errors import GapsumError

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20  # Without a buffer size, pyarrow loads a row group's whole column.
_NOT_UTF8 = "the text is not valid UTF-8, which Parquet requires; export the file again"


def read_parquet(file: InputFile, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    """Yield a record for each row. Without `wanted` all columns are read, and otherwise those that may be the text."""
    import pyarrow
    import pyarrow.parquet

    path = file.path
    if not file.stream.seekable():
        raise GapsumError(
            f"{format_location(path)} is Parquet, which cannot be read from a stream. Save it to a file first."
        )
    try:
        parquet = pyarrow.parquet.ParquetFile(
            file.stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        columns = _columns_to_read(parquet.schema_arrow.names, wanted, path)
        folded_names, stored_names = list(columns), list(columns.values())
        first_row = 1
        for group in range(parquet.num_row_groups):  # One reader over all groups would keep memory from each.
            for batch in parquet.iter_batches(_BATCH_ROWS, [group], stored_names, use_threads=False):
                yield from _batch_records(batch.select(stored_names).rename_columns(folded_names), path, first_row)
                first_row += len(batch)
    except (pyarrow.ArrowException, OSError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise GapsumError(
            f"{format_location(path)} is cut off or damaged ({reason}). Copy or download it again."
        ) from error


def _columns_to_read(stored_names: Sequence[str], wanted: Sequence[str], path: str) -> dict[str, str]:
    """Return the stored name of each column to read, by its folded name."""
    columns = {fold_name(name): name for name in stored_names}
    present = [name for name in wanted if name in columns]
    # Any other column may take the place of a vague one such as `description`, so then all are read.
    if present and (len(wanted) == 1 or present[0] not in VAGUE_FIELDS):
        columns = {name: columns[name] for name in present}
    for name in columns:
        if name and sum(fold_name(stored) == name for stored in stored_names) > 1:
            raise GapsumError(f"{format_location(path)}: two columns are named '{name}'. Rename one of them.")
    return columns


def _batch_records(batch: Any, path: str, first_row: int) -> Iterator[Record | Rejected]:
    try:
        rows = batch.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            reason = _NOT_UTF8 if isinstance(error, UnicodeDecodeError) else f"a value cannot be read ({error})"
            yield Rejected(path, first_row, reason)
        else:  # Converting the rows one by one finds the bad ones.
            for index in range(len(batch)):
                yield from _batch_records(batch.slice(index, 1), path, first_row + index)
        return
    may_have_large_row = batch.get_total_buffer_size() > MAX_RECORD_BYTES
    for number, row in enumerate(rows, first_row):
        if may_have_large_row and _size_in_bytes(row) > MAX_RECORD_BYTES:
            yield Rejected(path, number, TOO_LARGE)
        else:
            yield Record(row, path, number)


def _size_in_bytes(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode())
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_in_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size_in_bytes, value))
    return 8
