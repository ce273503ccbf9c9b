"""Reads the input of `summarize` as rows, and adds a summary to a row."""

import itertools
from collections.abc import Iterator
from typing import Any

from finetune.data.documents import InputExample, scan_documents
from finetune.evaluation.rows import build_output_row
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, SHARE_READ, Summary
from finetune.summarizing.backends.base import ASK_AGAIN
from finetune.summarizing.batch.settings import SummarizeSettings
from gapsum.labelled.rows import PROBLEM_FIELD
from gapsum.records import Rejected, fold_name, format_columns, is_pipe
from gapsum.runtime.errors import GapsumError

Row = dict[str, Any]

# The most records that are read ahead in search of a readable one, and of the columns in `--keep`.
_MAX_RECORDS_CHECKED = 1000
# A kept column with one of these names may be the very one that the row has already.
_COPIED_KEYS = ("id", "document", "reference")
# The keys that `summarize` itself may write. A kept column with such a name gets `input_` before it.
_RESERVED_KEYS = (
    *_COPIED_KEYS,
    "prediction",
    "file",
    "line",
    SHARE_READ,
    HIT_LENGTH_LIMIT,
    PROBLEM_FIELD,
    ASK_AGAIN,
    "answer",
    "selected",
    "scores",
    CANDIDATES,
    "support",
    "sentences",
    "unchecked",
)


def open_rows(settings: SummarizeSettings) -> Iterator[Row | Rejected]:
    """Return an iterator with a row for each input record, or a `Rejected` for a record that cannot be read.

    The first records are read right away, so that a wrong file or column is refused before a model is fetched.
    """
    records = scan_documents(
        settings._inputs, settings, id_field=settings.id_field, kept=settings.keep, out=settings.out
    )
    all_records = itertools.chain(_read_and_check_head(records, settings), records)
    return (record if isinstance(record, Rejected) else _build_row(record, settings) for record in all_records)


def _read_and_check_head(
    records: Iterator[InputExample | Rejected], settings: SummarizeSettings
) -> list[InputExample | Rejected]:
    """Read and return the first records. Raise if none is readable, or if none has a column that `--keep` names."""
    head: list[InputExample | Rejected] = []
    missing_columns = list(settings.keep)
    last_readable = None
    for record in itertools.islice(records, _MAX_RECORDS_CHECKED):
        head.append(record)
        if isinstance(record, InputExample):
            last_readable = record
            missing_columns = [name for name in missing_columns if fold_name(name) not in record.fields]
        if last_readable is None:
            if not settings.out:  # Only a job with --out can set a bad record aside.
                break
        elif not missing_columns or is_pipe(settings.file):  # A pipe's next record may be long in coming.
            break

    if last_readable is None:
        if head and isinstance(head[0], Rejected):
            raise head[0].error()
    elif missing_columns:
        columns = format_columns(last_readable.fields)
        raise GapsumError(f"--keep names '{missing_columns[0]}', but {last_readable.file} has only {columns}.")
    return head


def _build_row(record: InputExample, settings: SummarizeSettings) -> Row:
    """Return the output row for a record, with the columns of `--keep` and an empty prediction."""
    row = build_output_row(record.example, "") | {"file": record.file, "line": record.line}
    for name in settings.keep:
        key = fold_name(name)
        value = record.value(name)
        is_in_row_already = key in _COPIED_KEYS and row.get(key) == value
        if key not in _RESERVED_KEYS:
            row[name] = value
        elif not is_in_row_already:
            row[f"input_{name}"] = value
    return row


def with_summary(row: Row, summary: Summary) -> Row:
    """Return a copy of the row with the summary as its `prediction`, and with the summary's other fields."""
    fields = {"prediction": summary.text, SHARE_READ: summary.share_read, HIT_LENGTH_LIMIT: summary.hit_length_limit}
    return row | fields | summary.extra_fields
