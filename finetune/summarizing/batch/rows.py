"""The rows of `summarize`, before and after their summaries are in them."""

import itertools
from collections.abc import Iterator
from typing import Any

from finetune.data.documents import InputExample, scan_documents
from finetune.data.rows import PROBLEM_FIELD
from finetune.evaluation.rows import build_output_row
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, SHARE_READ, Summary
from finetune.summarizing.backends.base import ASK_AGAIN
from finetune.summarizing.batch.settings import SummarizeSettings
from gapsum.records import Rejected, fold_name, format_columns, is_pipe
from gapsum.runtime.errors import GapsumError

Row = dict[str, Any]

_RECORDS_TRIED = 1000
_OWN_KEYS = (
    *("id", "document", "prediction", "reference", "file", "line", PROBLEM_FIELD, "answer", "selected", "scores"),
    *(SHARE_READ, HIT_LENGTH_LIMIT, CANDIDATES, ASK_AGAIN, "support", "sentences", "unchecked"),
)


def open_rows(settings: SummarizeSettings) -> Iterator[Row | Rejected]:
    """Reads the first records at once, so that a wrong file or column is refused before a model is fetched."""
    items = scan_documents(settings._inputs, settings, id_field=settings.id_field, kept=settings.keep, out=settings.out)
    head: list[InputExample | Rejected] = []
    lacking, good = list(settings.keep), None
    for item in itertools.islice(items, _RECORDS_TRIED):
        head.append(item)
        if isinstance(item, InputExample):
            lacking, good = [name for name in lacking if fold_name(name) not in item.fields], item
        if (good and (not lacking or is_pipe(settings.file))) or not (good or settings.out):
            break
    if isinstance(first := next(iter(head), None), Rejected) and not good:
        raise first.error()
    if good and lacking:
        raise GapsumError(f"--keep names '{lacking[0]}', but {good.file} has only {format_columns(good.fields)}.")
    return (it if isinstance(it, Rejected) else _open_row(it, settings) for it in itertools.chain(head, items))


def _open_row(found: InputExample, settings: SummarizeSettings) -> Row:
    row = build_output_row(found.example, "") | {"file": found.file, "line": found.line}
    for name in settings.keep:
        value = found.value(name)
        if fold_name(name) not in _OWN_KEYS:
            row[name] = value
        elif row.get(fold_name(name)) != value or fold_name(name) not in ("id", "document", "reference"):
            row[f"input_{name}"] = value
    return row


def with_summary(row: Row, summary: Summary) -> Row:
    written = {"prediction": summary.text, SHARE_READ: summary.share_read, HIT_LENGTH_LIMIT: summary.hit_length_limit}
    return row | written | summary.details
