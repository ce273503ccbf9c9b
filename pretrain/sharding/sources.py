"""What the readers do: turn input files into batches of text, one batch for each tar."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cluster.ray_data.inputs import accepted
from gapsum.records import READING, read_documents
from gapsum.runtime.batching import batched
from pretrain.sharding.journal import GroupRecord, Journal
from pretrain.shards.manifest import Split


@dataclass(frozen=True)
class Batch:
    tar: str
    texts: list[bytes]  # UTF-8


def tar_name(split: Split, group: int, part: int) -> str:
    return f"{split}-{group:05d}-{part:05d}"


def split_of(name: str) -> str:
    return name.split("-")[0]


def group_of(name: str) -> int:
    return int(name.split("-")[1])


@dataclass(frozen=True)
class Source:
    """A group of texts. Iterating gives the batches of its tars that are not done, the same each time."""

    group: int
    journal: Journal
    tar_text_bytes: int
    done: frozenset[str]
    # Known if the group was once read to its end; reading then stops at the last of them.
    missing: int | None

    def __iter__(self) -> Iterator[Batch]:
        return itertools.islice((batch for batch in self._batches() if batch.tar not in self.done), self.missing)

    def _batches(self) -> Iterator[Batch]:
        raise NotImplementedError

    def _cut(self, split: Split, texts: Iterable[bytes], record: GroupRecord) -> Iterator[Batch]:
        for part, some in enumerate(batched(texts, len, self.tar_text_bytes)):
            record.tars.append(name := tar_name(split, self.group, part))
            yield Batch(name, some)


@dataclass(frozen=True)
class FileSource(Source):
    """Input files. Candidates for validation go to the journal, since how many may be taken is not yet known."""

    paths: tuple[str, ...]
    text_field: str | None
    held_out_interval: int
    reading: int = READING

    def _batches(self) -> Iterator[Batch]:
        record = GroupRecord([], [], [])
        yield from self._cut("train", self._texts(record), record)
        self.journal.add_group(self.group, record)

    def _texts(self, record: GroupRecord) -> Iterator[bytes]:
        read = functools.partial(read_documents, text_field=self.text_field, reading=self.reading)
        for document in accepted(read, self.paths, record.rejected):
            if document.text and not document.text.isspace():
                text = document.text.encode()
                if _hash(text) * self.held_out_interval < 1 << 64:
                    record.held_out.append(document.text)
                else:
                    yield text


@dataclass(frozen=True)
class HeldOutSource(Source):
    """The candidates of all earlier groups: those with the lowest hashes for validation, the rest for training."""

    most_validation_documents: int

    def _batches(self) -> Iterator[Batch]:
        texts = (text.encode() for group in range(self.group) for text in self.journal.group(group).held_out)
        validation: list[bytes] = []
        train: list[bytes] = []
        # Copies of a text stay together, or validation would measure memory.
        for _, equal in itertools.groupby(sorted(texts, key=_hash), key=_hash):
            copies = list(equal)
            (validation if len(validation) + len(copies) <= self.most_validation_documents else train).extend(copies)
        record = GroupRecord([], [], [])
        yield from self._cut("validation", validation, record)
        yield from self._cut("train", train, record)
        self.journal.add_group(self.group, record)


def _hash(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "big")
