"""Writes and opens a prepared data set: one Arrow file with every row, and the row numbers of each split."""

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

from finetune.data.split import draw_missing_splits
from finetune.data.split_rules import SplitRules
from gapsum.io import storage
from gapsum.labelled.rows import SPLITS, LabelledExample
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from gapsum.text.words import DOTLESS_I, fold

_ROWS_FILE = "rows.arrow"
_SCHEMA = pyarrow.schema(
    {
        "id": pyarrow.string(),
        "document": pyarrow.string(),
        "references": pyarrow.list_(pyarrow.string()),
        "subject": pyarrow.string(),  # This column is optional when a set is opened.
    }
)
_BATCH_ROWS = 16_384
_BATCH_CHARACTERS = 16_000_000
_WHITE_SPACE = string.whitespace.encode()


@dataclass(frozen=True)
class WrittenSplits:
    """This describes the splits that `write_splits` has written."""

    sizes: dict[str, int]
    drawn: list[str]  # The splits that were taken from the training rows.
    seen_in_training: dict[str, list[str]]  # For validation and test: the ids of documents that training has too.
    fingerprint: str
    notes: list[str]


class StoredSplit(Sequence[LabelledExample]):
    """Reads the given rows from memory-mapped Arrow batches. It never changes, so threads may share it."""

    def __init__(self, batches: Sequence[Any], rows: np.ndarray) -> None:
        self._batches = batches
        self._rows = rows
        self._batch_starts = [0, *itertools.accumulate(map(len, batches))]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> LabelledExample: ...
    @overload
    def __getitem__(self, index: slice) -> "StoredSplit": ...
    def __getitem__(self, index: int | slice) -> "LabelledExample | StoredSplit":
        if isinstance(index, slice):
            return StoredSplit(self._batches, self._rows[index])
        row = int(self._rows[index])
        batch = bisect.bisect_right(self._batch_starts, row) - 1
        offset = row - self._batch_starts[batch]
        id, document, references, *subject = (column[offset].as_py() for column in self._batches[batch].columns)
        return LabelledExample(id, document, tuple(references), row, *subject)


def open_splits(folder: str) -> dict[str, Sequence[LabelledExample]]:
    """Return the training, validation and test splits of the prepared set in `folder`."""
    try:
        batches = _map_batches(folder)
        return {split: StoredSplit(batches, np.load(_split_path(folder, split), mmap_mode="r")) for split in SPLITS}
    except (OSError, ValueError, EOFError) as error:
        raise GapsumError(f"The prepared data set in {folder} is damaged ({error}). Remove that folder.") from error


def write_splits(
    folder: str, examples: Iterable[tuple[str | None, LabelledExample]], sizes: Mapping[str, float], rules: SplitRules
) -> WrittenSplits:
    """Write the examples, each given with its split or None, and draw the splits that are missing.

    Where a split is drawn, finding the groups takes some hundred bytes of memory for each row.
    """
    index = _RowIndex()
    _write_rows(folder, index.add_all(examples))
    batches = _map_batches(folder)
    all_rows = StoredSplit(batches, np.arange(len(index)))
    assignment = draw_missing_splits(index.rows_by_split(), sizes, lambda: rules.find_groups(all_rows))
    splits = assignment.rows
    for split in SPLITS:
        with storage.writing(_split_path(folder, split)) as file:
            np.save(file, splits[split], allow_pickle=False)

    seen_in_training = {}
    for split in ("validation", "test"):
        repeated = StoredSplit(batches, index.rows_repeating(splits[split], splits["train"]))
        seen_in_training[split] = [example.id for example in repeated if example.document.strip()]
    return WrittenSplits(
        sizes={split: len(splits[split]) for split in SPLITS},
        drawn=assignment.drawn,
        seen_in_training=seen_in_training,
        fingerprint=index.fingerprint(splits),
        notes=assignment.notes,
    )


class _RowIndex:
    """Keeps 17 bytes for each row that is written: its given split, a hash of the row and a hash of its document."""

    def __init__(self) -> None:
        self._given_splits = array.array("B")
        self._row_hashes = bytearray()
        self._document_hashes = bytearray()

    def __len__(self) -> int:
        return len(self._given_splits)

    def add_all(self, examples: Iterable[tuple[str | None, LabelledExample]]) -> Iterator[LabelledExample]:
        """Index each example, and pass it on. One without a split counts as training."""
        for split, example in examples:
            document = example.document.encode()
            id_and_references = "\0".join([example.id, *example.references, ""]).encode()  # No text holds NUL.
            self._given_splits.append(SPLITS.index(split or "train"))
            self._row_hashes += hashlib.sha256(id_and_references + document).digest()[:8]
            folded = fold(example.document).replace(DOTLESS_I, "i").encode().translate(None, _WHITE_SPACE)
            self._document_hashes += hashlib.sha256(folded).digest()[:8]
            yield example

    def rows_by_split(self) -> dict[str, np.ndarray]:
        """Return the row numbers of each split, as the files gave them."""
        given_splits = np.asarray(self._given_splits)
        return {split: np.flatnonzero(given_splits == number) for number, split in enumerate(SPLITS)}

    def rows_repeating(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` whose document is also among `other_rows`, after `fold` and without white space."""
        hashes = np.frombuffer(self._document_hashes, "<u8")
        return rows[np.isin(hashes[rows], hashes[other_rows])]

    def fingerprint(self, splits: Mapping[str, np.ndarray]) -> str:
        """Return a digest of the rows of each split, in their order."""
        hashes = np.frombuffer(self._row_hashes, "<u8")
        digest = hashlib.sha256()
        for split in SPLITS:
            digest.update(split.encode() + hashes[splits[split]].tobytes())
        return digest.hexdigest()[:32]


def _write_rows(folder: str, examples: Iterable[LabelledExample]) -> None:
    with storage.writing(os.path.join(folder, _ROWS_FILE)) as file, pyarrow.ipc.new_file(file, _SCHEMA) as writer:
        for batch in batches_of_at_least(examples, _count_characters, _BATCH_CHARACTERS, _BATCH_ROWS):
            columns = [[getattr(example, name) for example in batch] for name in _SCHEMA.names]
            writer.write_batch(pyarrow.record_batch(columns, schema=_SCHEMA))


def _map_batches(folder: str) -> list[Any]:
    reader = pyarrow.ipc.open_file(pyarrow.memory_map(os.path.join(folder, _ROWS_FILE)))
    return [reader.get_batch(index) for index in range(reader.num_record_batches)]


def _split_path(folder: str, split: str) -> str:
    return os.path.join(folder, f"{split}.npy")


def _count_characters(example: LabelledExample) -> int:
    return len(example.document) + sum(map(len, example.references))
