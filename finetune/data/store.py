"""A prepared set: every row in one Arrow file, the rows of each split, and `dataset.json`, which is written last."""

import array
import bisect
import hashlib
import itertools
import os
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import pyarrow

from finetune.data.groups import Groups
from finetune.data.rows import SPLITS, Labelled
from finetune.data.split import completed
from gapsum.io import formats, storage
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError

_ROWS = "rows.arrow"
_SCHEMA = pyarrow.schema(
    {
        "id": pyarrow.string(),
        "document": pyarrow.string(),
        "references": pyarrow.list_(pyarrow.string()),
        "subject": pyarrow.string(),  # Sets that were prepared under the first split rules may lack it.
    }
)
_BATCH_ROWS = 16_384
_BATCH_CHARACTERS = 16_000_000
_LOWER = bytes(range(256)).lower()
_SPACES = string.whitespace.encode()


@dataclass(frozen=True)
class WrittenSplits:
    sizes: dict[str, int]
    drawn: list[str]  # The splits that were taken from the training rows.
    seen_in_training: dict[str, list[str]]  # For validation and test: the ids of documents that training has too.
    fingerprint: str
    notes: list[str]


class Split(Sequence[Labelled]):
    """Rows of memory-mapped batches. Nothing in it changes, so threads may share it."""

    def __init__(self, batches: Sequence[Any], rows: np.ndarray) -> None:
        self._batches, self._rows = batches, rows
        self._starts = [0, *itertools.accumulate(map(len, batches))]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Labelled: ...
    @overload
    def __getitem__(self, index: slice) -> "Split": ...
    def __getitem__(self, index: int | slice) -> "Labelled | Split":
        if isinstance(index, slice):
            return Split(self._batches, self._rows[index])
        row = int(self._rows[index])
        batch = bisect.bisect_right(self._starts, row) - 1
        id, document, references, *subject = (
            column[row - self._starts[batch]].as_py() for column in self._batches[batch].columns
        )
        return Labelled(id, document, tuple(references), row, *subject)


def open_splits(folder: str) -> dict[str, Sequence[Labelled]]:
    try:
        batches = _batches(folder)
        return {split: Split(batches, np.load(os.path.join(folder, f"{split}.npy"), mmap_mode="r")) for split in SPLITS}
    except (OSError, ValueError, EOFError) as error:
        raise GapsumError(f"The prepared data set in {folder} is damaged ({error}). Remove that folder.") from error


def _batches(folder: str) -> list[Any]:
    reader = pyarrow.ipc.open_file(pyarrow.memory_map(os.path.join(folder, _ROWS)))
    return [reader.get_batch(index) for index in range(reader.num_record_batches)]


def write_splits(
    folder: str, examples: Iterable[tuple[str | None, Labelled]], sizes: Mapping[str, float], split_rules: int
) -> WrittenSplits:
    """Memory grows by 17 bytes a row while reading: its split, and hashes of the row and of its document.

    Where a split is drawn, finding the groups takes some hundred bytes a row more.
    """
    origins, row_hashes, document_hashes = array.array("B"), bytearray(), bytearray()

    def noted() -> Iterator[Labelled]:
        for split, example in examples:
            document = example.document.encode()
            others = "\0".join([example.id, *example.references, ""]).encode()  # No text holds NUL.
            origins.append(SPLITS.index(split or "train"))
            row_hashes.extend(hashlib.sha256(others + document).digest()[:8])
            document_hashes.extend(hashlib.sha256(document.translate(_LOWER, _SPACES)).digest()[:8])
            yield example

    with storage.writing(os.path.join(folder, _ROWS)) as file, pyarrow.ipc.new_file(file, _SCHEMA) as writer:
        for batch in batched(noted(), _characters, _BATCH_CHARACTERS, _BATCH_ROWS):
            columns = [[getattr(example, name) for example in batch] for name in _SCHEMA.names]
            writer.write_batch(pyarrow.record_batch(columns, schema=_SCHEMA))
    given = {split: np.flatnonzero(np.asarray(origins) == SPLITS.index(split)) for split in SPLITS}
    batches = _batches(folder)

    def find_groups() -> Groups:
        rows = Split(batches, np.arange(len(origins)))
        return Groups(len(rows)) if split_rules == formats.FIRST_SPLIT_RULES else Groups.of(rows)

    division = completed(given, sizes, find_groups)
    splits, fingerprint = division.rows, hashlib.sha256()
    for split in SPLITS:
        fingerprint.update(split.encode() + np.frombuffer(row_hashes, "<u8")[splits[split]].tobytes())
        with storage.writing(os.path.join(folder, f"{split}.npy")) as file:
            np.save(file, splits[split], allow_pickle=False)
    documents = np.frombuffer(document_hashes, "<u8")
    seen = {}
    for split in SPLITS[1:]:
        rows = splits[split][np.isin(documents[splits[split]], documents[splits["train"]])]
        seen[split] = [example.id for example in Split(batches, rows) if example.document.strip()]
    counts = {split: len(splits[split]) for split in SPLITS}
    return WrittenSplits(counts, division.drawn, seen, fingerprint.hexdigest()[:32], division.notes)


def _characters(example: Labelled) -> int:
    return len(example.document) + sum(map(len, example.references))
