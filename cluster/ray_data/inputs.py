"""Divides a job's input files into groups for the readers, and decides the size of a batch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gapsum.io import formats, storage
from gapsum.io.remote.services import is_common_crawl, is_http
from gapsum.records import STDIN, CorpusFile, Rejected
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")

_MIB = 1 << 20
# Each batch becomes a file. A small corpus needs small batches to keep the workers busy, and a large one few files.
_WANTED_BATCHES = 256
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 2 * _MIB, 32 * _MIB
# Opening a file costs about as much as reading this many bytes.
_MIN_FILE_WEIGHT = 4096
# Common Crawl advises this number, and throttles clients that open many more.
_COMMON_CRAWL_CONNECTIONS = 10


@dataclass(frozen=True)
class InputPlan:
    """Says how the input is cut into work. The cuts follow from the files alone, never from the number of workers."""

    # Each group is a run of consecutive files with one reader. No batch holds text of two groups.
    groups: list[list[CorpusFile]]
    # A batch is closed as soon as it holds this much text.
    batch_bytes: int
    # One document in this many is a candidate for validation, if the job holds any out.
    held_out_interval: int | None

    @property
    def files(self) -> list[CorpusFile]:
        """Return the files of all groups, in order."""
        return [file for group in self.groups for file in group]

    @property
    def input_bytes(self) -> int:
        """Return the size of all files as they are stored."""
        return sum(file.size for file in self.files)

    @property
    def max_readers(self) -> int | None:
        """Return how many of the files may be read at once, if their server sets a limit."""
        is_limited = any(is_http(file.path) and is_common_crawl(file.path) for file in self.files)
        return _COMMON_CRAWL_CONNECTIONS if is_limited else None

    def paths(self, group: int) -> tuple[str, ...]:
        """Return the paths of a group's files."""
        return tuple(file.path for file in self.groups[group])


def plan_input(files: Sequence[CorpusFile], batch_bytes: int | None, held_out_bytes: int | None = None) -> InputPlan:
    """Group the files, and choose a batch size if none is given.

    At most about `held_out_bytes` of the stored input become candidates for validation.
    """
    # The total is rounded up to a power of two, so that replacing a damaged file seldom changes how others are cut.
    total = 1 << sum(file.size for file in files).bit_length()
    if batch_bytes is None:
        batch_bytes = min(max(total // _WANTED_BATCHES, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
    groups: list[list[CorpusFile]] = []
    bytes_left_in_group = 0
    for file in files:
        if bytes_left_in_group <= 0:
            groups.append([])
            bytes_left_in_group = 2 * batch_bytes
        groups[-1].append(file)
        bytes_left_in_group -= max(file.size, _MIN_FILE_WEIGHT)
    held_out_interval = max(100, total // held_out_bytes) if held_out_bytes else None
    return InputPlan(groups, batch_bytes, held_out_interval)


def require_rereadable(files: Sequence[CorpusFile]) -> None:
    """Raise if a file is standard input or a pipe."""
    for file in files:
        if file.path == STDIN or not (storage.is_remote(file.path) or os.path.isfile(file.path)):
            name = "Standard input" if file.path == STDIN else file.path
            raise GapsumError(
                f"{name} can be read only once, and by this process, "
                "so it cannot be divided among workers. Save it to a file first."
            )


def skip_rejected(items: Iterable[T | Rejected], rejected: list[dict[str, Any]]) -> Iterator[T]:
    """Yield the good records, and append the bad ones to `rejected` in their stored form."""
    for item in items:
        if isinstance(item, Rejected):
            rejected.append(formats.REJECTED.dump(item))
        else:
            yield item
