"""Computes an extractor's training labels, which are the ROUGE oracle's sentences, and caches them on disk."""

import contextlib
import os
import struct
from collections.abc import Sequence
from importlib.metadata import version

from finetune.data.dataset import LabelledExample
from finetune.evaluation.oracle import oracle


class OracleLabels:
    """Gives the oracle's sentences for the rows of a data set, from a cache file beside the prepared rows.

    The file has a record of fixed size for each row: 1 + the number of sentences, and then their indices. A record of
    zeros has not been computed yet. Any number of ranks and runs may share the file, since all write the same bytes.
    """

    def __init__(self, dataset_folder: str, max_sentences: int, language: str) -> None:
        self._max_sentences = max_sentences
        self._language = language
        # Raise the number in this name whenever sentences or words are split differently.
        name = f"oracle-3-{max_sentences}-{language}-sentencex-{version('sentencex')}.bin"
        self._path = os.path.join(dataset_folder, name)
        # The size is a power of two, so that no record lies across two pages and could be stored by half.
        self._integers_per_record = 1 << max_sentences.bit_length()
        self._record = struct.Struct(f"<{self._integers_per_record}I")

    def of(self, example: LabelledExample, sentences: Sequence[str]) -> list[int]:
        """Return the indices of the document's sentences that best match the example's first reference."""
        assert example.row is not None
        offset = example.row * self._record.size
        indices = self._read(offset)
        if indices is None:
            indices = oracle(sentences, example.references[0], self._max_sentences, self._language)
            self._write(offset, indices)
        return indices

    def _read(self, offset: int) -> list[int] | None:
        """Return the indices in the record at this offset, or None if the cache lacks it."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                count_plus_one, *indices = self._record.unpack(os.pread(file.fileno(), self._record.size, offset))
        except (OSError, struct.error):
            return None
        return indices[: count_plus_one - 1] if count_plus_one else None

    def _write(self, offset: int, indices: Sequence[int]) -> None:
        """Store a record. A failure is ignored, since a cache that cannot be written only costs time."""
        padding = [0] * (self._integers_per_record - 1 - len(indices))
        record = self._record.pack(len(indices) + 1, *indices, *padding)
        with contextlib.suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.pwrite(descriptor, record, offset)
            finally:
                os.close(descriptor)
