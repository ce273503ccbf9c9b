"""Keeps track of what is done in a shard folder, so that a rerun does only the rest.

The journal is the folder `job/`, which training does not need:

job.json        the settings, the input files and how they were cut
groups/N.json   a group of files was read to its end: its tars, its bad records and its held-out texts
tars/NAME.json  a tar is complete; these are gathered into tars.json when the job ends
refused.json    the job stopped at bad input
damaged.json    files that `gapsum verify` found damaged
"""

import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from gapsum.io import formats, migrations, storage
from gapsum.io.parts import PartStore
from pretrain.shards.manifest import JOB_FOLDER, Split, Tar
from pretrain.shards.tar import index_file, tar_file

_PARALLEL_READS = 32
_TAR_OR_INDEX = re.compile(r"((?:train|validation)-\d+-\d+)\.(?:tar|idx)")


def tar_name(split: Split, group: int, part: int) -> str:
    """Return the name of a group's tar, without an extension."""
    return f"{split}-{group:05d}-{part:05d}"


def split_of(tar: str) -> str:
    """Return the split in a tar's name."""
    return tar.split("-")[0]


def group_of(tar: str) -> int:
    """Return the group in a tar's name."""
    return int(tar.split("-")[1])


@dataclass(frozen=True)
class GroupRecord:
    """Holds what a reader found in a group: its tars' names, its bad records and its candidates for validation."""

    tars: list[str] = field(default_factory=list)
    rejected: list[dict[str, Any]] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)


class Journal:
    """Reads and writes the journal of one shard folder. Readers and workers add to it from their own processes."""

    def __init__(self, shard_folder: str) -> None:
        self._shard_folder = shard_folder
        self.folder = storage.join(shard_folder, JOB_FOLDER)
        self._lists = PartStore(self.folder)
        self._groups = PartStore(storage.join(self.folder, "groups"))
        self._new_tars = PartStore(storage.join(self.folder, "tars"))

    def groups_read(self) -> set[int]:
        """Return the groups that were read to their end. Some of their tars may still be missing."""
        return {int(name) for name in self._groups.names()}

    def group(self, group: int) -> GroupRecord:
        """Return the record of a group that was read to its end."""
        return formats.SHARD_GROUP.load(GroupRecord, self._groups.read(_group_name(group)))

    def add_group(self, group: int, record: GroupRecord) -> None:
        """Note that a group was read to its end."""
        self._groups.write(_group_name(group), formats.SHARD_GROUP.dump(record))

    def add_tar(self, tar: Tar) -> None:
        """Note that a tar and its index are written."""
        self._new_tars.write(tar.name, tar)

    def has_new_tars(self) -> bool:
        """Return whether a tar was written after the last `set_tars`."""
        return bool(self._new_tars.names())

    def set_tars(self, tars: Iterable[Tar]) -> None:
        """Replace all notes of tars by one list."""
        self._lists.write("tars", list(tars))
        self._new_tars.remove_folder()

    def finished_tars(self) -> dict[str, Tar]:
        """Return by name the tars that were written and are still intact."""
        return {tar.name: tar for tar in self.intact_tars(self._noted_tars())}

    def intact_tars(self, tars: Iterable[Tar]) -> list[Tar]:
        """Return the tars whose files are there, have the right size, and are not noted as damaged.

        On an object store the sizes are left to `verify`, since a request for each would take long.
        """
        files = set(storage.list_names(self._shard_folder)) - self.damaged_files()
        present = [tar for tar in tars if tar_file(tar.name) in files and index_file(tar.name) in files]
        if storage.is_remote(self._shard_folder):
            return present
        return [tar for tar in present if storage.size(self._path(tar_file(tar.name))) == tar.tar_bytes]

    def has_tar_files(self) -> bool:
        """Return whether the shard folder holds any tar or index, whether or not the journal knows it."""
        return bool(self._tar_files())

    def damaged_files(self) -> set[str]:
        """Return the files that `gapsum verify` last found damaged."""
        return set(self._read_list("damaged"))

    def set_damaged_files(self, files: Collection[str]) -> None:
        """Note which files are damaged. With none, a read-only folder is not written to."""
        if files:
            self._lists.write("damaged", sorted(files))
        elif self._lists.has("damaged"):
            self._lists.remove("damaged")

    def remove_damaged_tars(self) -> None:
        """Remove the tars and indexes that are noted as damaged."""
        for file in self.damaged_files().intersection(self._tar_files()):
            storage.remove(self._path(file))

    def keep_only(self, groups: Collection[int]) -> None:
        """Forget all other groups, and then remove their tars."""
        self.set_tars(tar for tar in self._noted_tars() if group_of(tar.name) in groups)
        for group in self.groups_read().difference(groups):
            self._groups.remove(_group_name(group))
        for file, tar in self._tar_files().items():
            if group_of(tar) not in groups:
                storage.remove(self._path(file))

    def remove_partial_files(self) -> None:
        """Remove what killed writers left in the journal."""
        self._lists.remove_partial_files()
        self._groups.remove_partial_files()

    def _noted_tars(self) -> list[Tar]:
        """Return every tar that was noted as written. A new note replaces the listed tar of the same name."""
        with ThreadPoolExecutor(_PARALLEL_READS) as threads:
            new_rows = list(threads.map(self._new_tars.read, sorted(self._new_tars.names())))
        tars = [Tar(*migrations.migrate_tar_row(row)) for row in self._read_list("tars") + new_rows]
        return list({tar.name: tar for tar in tars}.values())

    def _tar_files(self) -> dict[str, str]:
        """Map each tar or index in the shard folder to the name of its tar."""
        matches = map(_TAR_OR_INDEX.fullmatch, storage.list_names(self._shard_folder))
        return {match[0]: match[1] for match in matches if match}

    def _read_list(self, name: str) -> list[Any]:
        return self._lists.read(name) if self._lists.has(name) else []

    def _path(self, file: str) -> str:
        return storage.join(self._shard_folder, file)


def _group_name(group: int) -> str:
    return f"{group:05d}"
