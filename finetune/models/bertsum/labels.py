"""The oracle's sentences for each row of a data set, worked out when first needed and kept beside the prepared rows."""

import contextlib
import os
import struct
from collections.abc import Sequence
from importlib.metadata import version

from finetune.data.dataset import LabelledExample
from finetune.evaluation.oracle import oracle


class OracleLabels:
    """One record for each row, at a fixed place: 1 + the count, then the numbers. All zeros is a row not yet seen.

    Any number of ranks and runs may share the file, since they can only write the same bytes.
    """

    def __init__(self, dataset_folder: str, most: int, language: str) -> None:
        self._most, self._language = most, language
        # Raise the number in this name whenever sentences or words are split differently.
        name = f"oracle-2-{most}-{language}-sentencex-{version('sentencex')}.bin"
        self._path = os.path.join(dataset_folder, name)
        # A power of two, so that no record lies across two pages and is stored by half.
        self._numbers = 1 << most.bit_length()
        self._record = struct.Struct(f"<{self._numbers}I")

    def of(self, example: LabelledExample, sentences: Sequence[str]) -> list[int]:
        assert example.row is not None
        place = example.row * self._record.size
        with contextlib.suppress(OSError, struct.error), open(self._path, "rb", buffering=0) as file:
            size, *numbers = self._record.unpack(os.pread(file.fileno(), self._record.size, place))
            if size:
                return numbers[: size - 1]
        chosen = oracle(sentences, example.references[0], self._most, self._language)
        record = self._record.pack(len(chosen) + 1, *chosen, *[0] * (self._numbers - 1 - len(chosen)))
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.pwrite(descriptor, record, place)
            finally:
                os.close(descriptor)
        return chosen
