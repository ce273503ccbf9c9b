"""Reads input files into batches of text, one batch for each tar. This code runs in the readers."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cluster.ray_data.inputs import skip_rejected
from gapsum.records import read_documents
from gapsum.runtime.batching import batches_of_at_least
from pretrain.sharding.journal import GroupRecord, Journal, tar_name
from pretrain.shards.manifest import Split


@dataclass(frozen=True)
class TextBatch:
    """Holds the documents of one tar, in UTF-8."""

    tar: str
    texts: list[bytes]


@dataclass(frozen=True)
class GroupProgress:
    """Says how far a group has come."""

    group: int
    finished_tars: frozenset[str]
    # This is known only if the group was once read to its end. Reading then stops at the last missing tar.
    missing_tar_count: int | None

    @property
    def is_complete(self) -> bool:
        """Return whether the group was read to its end, and has all its tars."""
        return self.missing_tar_count == 0


@dataclass(frozen=True)
class TarSource(ABC):
    """Yields the batches of one group's unfinished tars, the same ones each time it is iterated."""

    progress: GroupProgress
    journal: Journal
    tar_text_bytes: int

    def __iter__(self) -> Iterator[TextBatch]:
        unfinished = (batch for batch in self._all_batches() if batch.tar not in self.progress.finished_tars)
        return itertools.islice(unfinished, self.progress.missing_tar_count)

    @abstractmethod
    def _all_batches(self) -> Iterator[TextBatch]:
        """Yield the batches of all the group's tars, and then add the group to the journal."""

    def _cut(self, split: Split, texts: Iterable[bytes], record: GroupRecord) -> Iterator[TextBatch]:
        """Cut the texts into batches, and list their tars in `record`."""
        for part, batch in enumerate(batches_of_at_least(texts, len, self.tar_text_bytes)):
            name = tar_name(split, self.progress.group, part)
            record.tars.append(name)
            yield TextBatch(name, batch)


@dataclass(frozen=True)
class FileSource(TarSource):
    """Reads a group of input files. Candidates for validation wait in the journal until their quota is known."""

    paths: tuple[str, ...]
    text_field: str | None
    encoding: str
    held_out_interval: int

    def _all_batches(self) -> Iterator[TextBatch]:
        record = GroupRecord()
        yield from self._cut("train", self._training_texts(record), record)
        self.journal.add_group(self.progress.group, record)

    def _training_texts(self, record: GroupRecord) -> Iterator[bytes]:
        """Yield the texts that are not blank, and put bad records and candidates for validation into `record`."""
        for path in self.paths:
            items = read_documents(path, text_field=self.text_field, encoding=self.encoding)
            for document in skip_rejected(items, record.rejected):
                if not document.text or document.text.isspace():
                    continue
                text = document.text.encode()
                is_candidate = _hash(text) * self.held_out_interval < 1 << 64
                if is_candidate:
                    record.held_out.append(document.text)
                else:
                    yield text


@dataclass(frozen=True)
class HeldOutSource(TarSource):
    """Reads the candidates of all other groups. Those with the lowest hashes go to validation, the rest to training."""

    max_validation_documents: int

    def _all_batches(self) -> Iterator[TextBatch]:
        file_groups = range(self.progress.group)
        texts = (text.encode() for group in file_groups for text in self.journal.group(group).held_out)
        validation: list[bytes] = []
        train: list[bytes] = []
        # Copies of a text stay together, or validation would measure memorization.
        for _, equal_texts in itertools.groupby(sorted(texts, key=_hash), key=_hash):
            copies = list(equal_texts)
            if len(validation) + len(copies) <= self.max_validation_documents:
                validation += copies
            else:
                train += copies
        record = GroupRecord()
        yield from self._cut("validation", validation, record)
        yield from self._cut("train", train, record)
        self.journal.add_group(self.progress.group, record)


def _hash(text: bytes) -> int:
    """Return a 64-bit hash that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "big")
