"""Records the settings and the input that a job was begun with, and finds what has changed in the input since."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gapsum.io import storage
from gapsum.records import CorpusFile, scan_texts
from gapsum.records.types import Undecodable
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError

_MIB = 1 << 20
_TOTAL_SAMPLE_BYTES, _MIN_SAMPLE_BYTES = 128 * _MIB, 32 << 10
# `--encoding` has no effect on Parquet and web archives.
_FILES_WITHOUT_ENCODING = r"\.(parquet|warc|wet)(\.(gz|gzip|zst|zstd|bz2|xz))?($|\?)"


class Stamp(NamedTuple):
    """Identifies the content of an input file. A remote file has only its redacted URL and its size."""

    path: str
    size: int
    modified: int | None
    # A hash of the file, or in a large corpus of its two ends. The end of a gzip file has a checksum of all of it.
    sample: str | None

    def same_content(self, other: "Stamp") -> bool:
        """Return whether both stamps are of the same content. A local file may have moved."""
        if self.sample is None or other.sample is None:
            return (self.path, self.size) == (other.path, other.size)
        return (self.size, self.sample) == (other.size, other.sample)


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """Holds the settings that decide a job's result, its input files, and how they were cut."""

    settings: Mapping[str, Any]
    stamps: list[Stamp]
    # A stamp hashes this many bytes at each end of its file.
    sample_bytes: int
    # These three say how the `InputPlan` cut the input.
    group_lengths: list[int]
    batch_bytes: int
    held_out_interval: int | None = None
    # A migration sets these two regular expressions if the job was begun under other rules for reading files. Work is
    # valid only for files whose paths match the first. The search of folders skipped files that match the second.
    valid_files_pattern: str | None = None
    skipped_files_pattern: str | None = None
    # If a migration sets this, work is valid only for files whose documents are in the column of this name.
    valid_text_column: str | None = None

    @property
    def has_other_rules(self) -> bool:
        """Return whether the job was begun under other rules for reading files than today's."""
        return self.valid_files_pattern is not None

    def is_read_the_same(self, path: str, encoding: str) -> bool:
        """Return whether a file gives the same documents with `encoding` as it gave this job, judging by its name."""
        if encoding != self.settings["encoding"] and not _matches(_FILES_WITHOUT_ENCODING, path):
            return False
        return self.valid_files_pattern is None or _matches(self.valid_files_pattern, path)

    def work_is_valid(self, path: str, encoding: str, *, is_complete: bool) -> bool:
        """Return whether this job's work on a file may be kept. This reads as much of the file as it must.

        Batches are cut by size. If even one record of a half-finished file is read differently, the finished batches
        do not end where the missing ones begin, and documents would be lost or doubled. So such a file must have no
        record that fails to decode, which the job may have read in another encoding.
        """
        if not self.is_read_the_same(path, encoding):
            return False
        checks_every_record = not is_complete and not _matches(_FILES_WITHOUT_ENCODING, path)
        if not checks_every_record and self.valid_text_column is None:
            return True
        try:
            for item, column in scan_texts(path, self.settings["text_field"], text_only=True, encoding=encoding):
                if isinstance(item, Undecodable) or self.valid_text_column not in (None, column.name):
                    return False
                if not checks_every_record:
                    break
        except GapsumError as error:
            if error.exit_code != GapsumError.exit_code:  # A passing fault says nothing about the file.
                raise
            return False
        return True

    def skipped_paths(self, files: Sequence[CorpusFile]) -> set[str]:
        """Return the paths of the files that this record lacks because the search of their folder skipped them."""
        if self.skipped_files_pattern is None or len(files) <= len(self.stamps):
            return set()
        recorded_paths = {stamp.path for stamp in self.stamps}
        new_paths = [file.path for file in files if redact(file.path) not in recorded_paths]
        return {path for path in new_paths if _matches(self.skipped_files_pattern, path)}

    def groups(self) -> list[list[Stamp]]:
        """Return the stamps of each group of files."""
        stamps = iter(self.stamps)
        return [list(itertools.islice(stamps, length)) for length in self.group_lengths]

    def unchanged_groups(self, current: "JobRecord") -> set[int]:
        """Return the groups that have the same files in both records, and are cut in the same way."""
        if (self.batch_bytes, self.held_out_interval) != (current.batch_bytes, current.held_out_interval):
            return set()
        pairs = zip(self.groups(), current.groups(), strict=False)
        return {group for group, (before, now) in enumerate(pairs) if not input_differences(before, now)}

    def restore_guessed_sizes(self, files: Sequence[CorpusFile]) -> list[CorpusFile]:
        """Replace each guessed size by the recorded one, so that the files are grouped as they were."""
        sizes = {stamp.path: stamp.size for stamp in self.stamps}
        return [
            replace(file, size=sizes.get(redact(file.path), file.size)) if file.size_is_guessed else file
            for file in files
        ]


def _matches(pattern: str, path: str) -> bool:
    return re.search(pattern, path, re.IGNORECASE) is not None


def choose_sample_bytes(file_count: int) -> int:
    """Return how much to hash of each end of each file."""
    return max(_TOTAL_SAMPLE_BYTES // (2 * file_count), _MIN_SAMPLE_BYTES)


def stamp_files(files: Sequence[CorpusFile], earlier: Iterable[Stamp], sample_bytes: int) -> list[Stamp]:
    """Return a stamp for each file. A file that has the size and time of its `earlier` stamp is not opened."""
    known_samples = {(stamp.path, stamp.size, stamp.modified): stamp.sample for stamp in earlier}
    stamps = []
    for file in files:
        if not os.path.isfile(file.path):
            stamps.append(Stamp(redact(file.path), file.size, modified=None, sample=None))
            continue
        modified = os.stat(file.path).st_mtime_ns
        sample = known_samples.get((file.path, file.size, modified))
        if sample is None:
            sample = _hash_ends(file, sample_bytes)
        stamps.append(Stamp(file.path, file.size, modified, sample))
    return stamps


def _hash_ends(file: CorpusFile, sample_bytes: int) -> str:
    """Hash the first and the last `sample_bytes` of a file, and no byte twice."""
    head = (0, min(sample_bytes, file.size))
    tail = (max(sample_bytes, file.size - sample_bytes), file.size)
    digest = hashlib.sha256()
    for start, end in (head, tail):
        for position in range(start, end, _MIB):
            digest.update(storage.read_bytes(file.path, position, min(position + _MIB, end)))
    return digest.hexdigest()[:32]


def input_differences(stored: Sequence[Stamp], given: Sequence[Stamp]) -> list[str]:
    """Describe each difference in a line. The same files in the same order are no change, even if they have moved."""
    if len(stored) == len(given) and all(map(Stamp.same_content, stored, given)):
        return []
    before = {stamp.path: stamp for stamp in stored}
    now = {stamp.path: stamp for stamp in given}
    lines = [f"{path} is no longer among the input" for path in before if path not in now]
    for path, stamp in now.items():
        if path not in before:
            lines.append(f"{path} is new")
        elif before[path].size != stamp.size:
            lines.append(f"{path} had {before[path].size:,} bytes, and has {stamp.size:,} now")
        elif not before[path].same_content(stamp):
            lines.append(f"{path} has other content")
    if not lines:
        lines.append("the files come in another order, or another number of times")
    return lines
