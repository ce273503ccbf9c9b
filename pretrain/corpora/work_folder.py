"""Holds the files of an unfinished corpus between the steps, and knows their names.

overlap.index          the held-out texts of the data sets that are excluded
group-G.json           a group of input files was read to its end: its parts and its bad records
part-G-P.lines         the documents of a part that passed the filters, as gzipped JSON Lines
NAME.run               a sorted run of keys or of copies
NAME.json              the step of that name is finished: what it counted, and the runs of copies that it wrote
refused                the job stopped at bad input
"""

import gzip
import re
import zlib
from collections.abc import Collection

from gapsum.io import storage
from gapsum.io.parts import PartStore
from gapsum.runtime.errors import JobFailedError

OVERLAP_INDEX = "overlap.index"
# A part's number is its group * 2^_PARTS_IN_GROUP_BITS + its index in the group.
_PARTS_IN_GROUP_BITS = 22
# These are the names that depend on one group alone. All others depend on the whole input.
_NAME_OF_ONE_GROUP = re.compile(r"group-(\d+)|part-(\d+)-\d+(?:-copies)?")


def group_name(group: int) -> str:
    """Return the name of a group's record."""
    return f"group-{group:05d}"


def first_part_of(group: int) -> int:
    """Return the number of a group's first part."""
    return group << _PARTS_IN_GROUP_BITS


def part_name(part: int) -> str:
    """Return the name under which a part is cleaned and stored."""
    group, index = divmod(part, 1 << _PARTS_IN_GROUP_BITS)
    return f"part-{group:05d}-{index:05d}"


class WorkFolder:
    """Stores the results of the steps. A step writes its record last, so a step without a record is done again."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.overlap_index_path = storage.join(path, OVERLAP_INDEX)
        self.records = PartStore(path)
        self.runs = PartStore(path, ".run")
        self._documents = PartStore(path, ".lines")

    def write_documents(self, part: int, lines: list[bytes]) -> None:
        """Store the documents of a part, each as a line of JSON."""
        self._documents.write_bytes(part_name(part), gzip.compress(b"".join(lines), 1, mtime=0))

    def read_documents(self, part: int) -> list[bytes]:
        """Return the documents of a part, each as a line of JSON."""
        name = part_name(part)
        try:
            return gzip.decompress(self._documents.read_bytes(name)).splitlines(keepends=True)
        except (OSError, EOFError, zlib.error) as error:
            message = f"{self._documents.path(name)} is damaged. Remove {self.path} to begin again."
            raise JobFailedError(message) from error

    def begun_groups(self) -> set[int]:
        """Return the groups of which at least one part is cleaned."""
        return {int(name.split("-")[1]) for name in self.records.names() if name.startswith("part-")}

    def cleaned_groups(self) -> set[int]:
        """Return the groups that were read to their end, and all of whose parts are cleaned."""
        finished_steps = self.records.names()
        groups = set()
        for name in finished_steps:
            if name.startswith("group-"):
                parts = self.records.read(name)["parts"]
                if all(part_name(part) in finished_steps for part in parts):
                    groups.add(int(name.removeprefix("group-")))
        return groups

    def keep_only(self, groups: Collection[int]) -> None:
        """Remove the other groups' parts, and all that was merged or written.

        The records go first, so that a kill leaves no record of a step whose files are gone.
        """
        for store in (self.records, self.runs, self._documents):
            for name in store.names():
                match = _NAME_OF_ONE_GROUP.fullmatch(name)
                if match is None or int(match[1] or match[2]) not in groups:
                    store.remove(name)
