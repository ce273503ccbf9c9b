"""SHARDS/job/: what has been done, so that a rerun does only the rest. Training does not need it.

job.json        the settings, the input files and how they were cut
groups/N.json   a group of files was read to its end: its tars, its bad records and its held-out texts
tars/NAME.json  a tar is complete; these are gathered into tars.json when the job ends
refused.json    the job stopped at bad input
damaged.json    files that `gapsum verify` found damaged
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gapsum.io import formats, storage
from pretrain.shards.manifest import JOB_FOLDER, Tar

_PARALLEL_READS = 32


@dataclass(frozen=True)
class GroupRecord:
    tars: list[str]
    rejected: list[dict[str, Any]]
    held_out: list[str]


class Journal:
    def __init__(self, shards: str) -> None:
        self.folder = storage.join(shards, JOB_FOLDER)

    def read_groups(self) -> set[int]:
        """The numbers of the groups that were read to their end."""
        return {int(name.removesuffix(".json")) for name in self._names("groups")}

    def group(self, number: int) -> GroupRecord:
        return formats.SHARD_GROUP.load(GroupRecord, storage.read_json(self._path(_group_file(number))))

    def add_group(self, number: int, record: GroupRecord) -> None:
        self._write(_group_file(number), formats.SHARD_GROUP.dump(record))

    def remove_group(self, number: int) -> None:
        storage.remove(self._path(_group_file(number)))

    def tars(self) -> dict[str, Tar]:
        with ThreadPoolExecutor(_PARALLEL_READS) as threads:
            single = list(threads.map(storage.read_json, (self._path(f"tars/{n}") for n in self._names("tars"))))
        return {row[0]: Tar(*row) for row in [*(self._read_if_there("tars.json") or []), *single]}

    def add_tar(self, tar: Tar) -> None:
        self._write(f"tars/{tar.name}.json", tar)

    def set_tars(self, tars: Iterable[Tar]) -> None:
        self._write("tars.json", list(tars))
        storage.remove(self._path("tars"))

    def has_new_tars(self) -> bool:
        return bool(self._names("tars"))

    def damaged(self) -> set[str]:
        return set(self._read_if_there("damaged.json") or [])

    def set_damaged(self, files: Iterable[str]) -> None:
        if names := sorted(files):
            self._write("damaged.json", names)
        elif storage.exists(self._path("damaged.json")):
            storage.remove(self._path("damaged.json"))

    def remove_partial_files(self) -> None:
        for folder in (self.folder, self._path("groups")):
            storage.remove_partial_files(folder)

    def _path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def _names(self, folder: str) -> list[str]:
        return [name for name in storage.list_names(self._path(folder)) if name.endswith(".json") and name[0] != "."]

    def _read_if_there(self, name: str) -> Any:
        return storage.read_json(self._path(name)) if storage.exists(self._path(name)) else None

    def _write(self, name: str, value: Any) -> None:
        storage.write_json(self._path(name), value, indent=None)


def _group_file(number: int) -> str:
    return f"groups/{number:05d}.json"
