"""A job's input files: how they are cut into work, and whether they have changed."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from gapsum.io import formats, storage
from gapsum.io.services import is_common_crawl, is_http
from gapsum.records import STDIN, CorpusFile, Rejected
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")

_MIB = 1 << 20
# A batch becomes a file: small corpora need small ones to keep the workers busy, and large corpora few files.
_WANTED_BATCHES = 256
_LEAST_BATCH_BYTES, _MOST_BATCH_BYTES = 2 * _MIB, 32 * _MIB
# Opening a file costs about as much as reading this many bytes.
_LEAST_FILE_WEIGHT = 4096
_SAMPLE_BYTES_IN_ALL, _LEAST_SAMPLE_BYTES = 128 * _MIB, 32 << 10
# As it advises. It throttles those who open many more.
_COMMON_CRAWL_CONNECTIONS = 10


@dataclass(frozen=True)
class InputPlan:
    """It follows from the input files alone, never from the workers."""

    # Runs of consecutive files. Each is read by one reader, and no batch holds text of two.
    groups: list[list[CorpusFile]]
    # A batch is closed as soon as it holds this much text.
    batch_bytes: int
    # One document in this many is a candidate for validation, where the job sets any aside.
    held_out_interval: int | None

    def paths(self, group: int) -> tuple[str, ...]:
        return tuple(file.path for file in self.groups[group])


def require_rereadable(files: Sequence[CorpusFile]) -> None:
    for file in files:
        if file.path == STDIN or not (storage.is_remote(file.path) or os.path.isfile(file.path)):
            raise GapsumError(
                f"{'Standard input' if file.path == STDIN else file.path} can be read only once, and by this process, "
                "so it cannot be divided among workers. Save it to a file first."
            )


def most_readers(files: Sequence[CorpusFile]) -> int | None:
    """How many of the files may be read at once, if their server sets a limit."""
    is_limited = any(is_http(file.path) and is_common_crawl(file.path) for file in files)
    return _COMMON_CRAWL_CONNECTIONS if is_limited else None


def plan_for(files: Sequence[CorpusFile], batch_bytes: int | None, held_out_bytes: int | None = None) -> InputPlan:
    """Of the input as stored, about `held_out_bytes` are set aside at most."""
    # Rounded, so that replacing a damaged file seldom changes how the others are cut.
    total = 1 << sum(file.size for file in files).bit_length()
    batch_bytes = batch_bytes or min(max(total // _WANTED_BATCHES, _LEAST_BATCH_BYTES), _MOST_BATCH_BYTES)
    groups: list[list[CorpusFile]] = []
    room = 0
    for file in files:
        if room <= 0:
            groups.append([])
            room = 2 * batch_bytes
        groups[-1].append(file)
        room -= max(file.size, _LEAST_FILE_WEIGHT)
    return InputPlan(groups, batch_bytes, held_out_bytes and max(100, total // held_out_bytes))


def accepted(
    read: Callable[[str], Iterable[T | Rejected]], paths: Iterable[str], rejected: list[dict[str, Any]]
) -> Iterator[T]:
    """The good records of the files. The bad ones are added to `rejected`, in their stored form."""
    for path in paths:
        for item in read(path):
            if isinstance(item, Rejected):
                rejected.append(formats.REJECTED.dump(item))
            else:
                yield item


class Stamp(NamedTuple):
    """What tells whether an input file has changed. A remote file has only its redacted URL and its size."""

    path: str
    size: int
    modified: int | None
    # A hash of the file, or in a large corpus of its two ends; the end of a gzip file has a checksum of all of it.
    sample: str | None

    def same_content(self, other: "Stamp") -> bool:
        if self.sample is None or other.sample is None:
            return (self.path, self.size) == (other.path, other.size)
        return (self.size, self.sample) == (other.size, other.sample)


def stamps_of(files: Sequence[CorpusFile], earlier: Sequence[Stamp], sample_bytes: int) -> list[Stamp]:
    """A file with the size and time of its `earlier` stamp is not opened."""
    known = {stamp[:3]: stamp for stamp in earlier}
    stamps = []
    for file in files:
        if not os.path.isfile(file.path):
            stamps.append(Stamp(redacted(file.path), file.size, None, None))
            continue
        key = (file.path, file.size, os.stat(file.path).st_mtime_ns)
        stamps.append(known.get(key) or Stamp(*key, _sample(file, sample_bytes)))
    return stamps


def with_stored_sizes(files: Sequence[CorpusFile], stored: Sequence[Stamp]) -> list[CorpusFile]:
    """A guessed size gives way to the one that the job was begun with, so that its input is cut as before."""
    sizes = {stamp.path: stamp.size for stamp in stored}
    return [
        replace(file, size=sizes.get(redacted(file.path), file.size)) if file.size_is_guessed else file
        for file in files
    ]


def sample_bytes_for(file_count: int) -> int:
    return max(_SAMPLE_BYTES_IN_ALL // (2 * file_count), _LEAST_SAMPLE_BYTES)


def _sample(file: CorpusFile, sample_bytes: int) -> str:
    digest = hashlib.sha256()
    for start, end in ((0, min(sample_bytes, file.size)), (max(sample_bytes, file.size - sample_bytes), file.size)):
        for position in range(start, end, _MIB):
            digest.update(storage.read_bytes(file.path, position, min(position + _MIB, end)))
    return digest.hexdigest()[:32]


def input_differences(stored: Sequence[Stamp], given: Sequence[Stamp]) -> list[str]:
    """One line for each difference. The same files in the same order are no change, wherever they now lie."""
    if len(stored) == len(given) and all(map(Stamp.same_content, stored, given)):
        return []
    before, now = {stamp.path: stamp for stamp in stored}, {stamp.path: stamp for stamp in given}
    lines = [f"{path} is no longer among the input" for path in before if path not in now]
    for path, stamp in now.items():
        if path not in before:
            lines.append(f"{path} is new")
        elif before[path].size != stamp.size:
            lines.append(f"{path} had {before[path].size:,} bytes, and has {stamp.size:,} now")
        elif not before[path].same_content(stamp):
            lines.append(f"{path} has other content")
    return lines or ["the files come in another order, or another number of times"]
