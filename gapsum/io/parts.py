"""The store of finished parts, through which every long job skips the work that it has already done.

A job gives each piece of its work a name, and writes the piece's result under that name when the piece is finished. A
part appears whole or not at all, so after any kill the job does exactly the pieces whose names are missing.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

from gapsum.io import storage


@dataclass(frozen=True)
class PartStore:
    """Keeps each part as the file `folder/NAME{suffix}`, on a disk or an object store.

    It holds no state, so it can be sent to workers. Stores with different suffixes may share a folder.
    """

    folder: str
    suffix: str = ".json"

    def path(self, name: str) -> str:
        """Return the path of a part's file."""
        return storage.join(self.folder, name + self.suffix)

    def has(self, name: str) -> bool:
        """Return whether the part is finished. To ask about many parts, call `names` once instead."""
        return storage.exists(self.path(name))

    def names(self) -> set[str]:
        """Return the names of all finished parts. Hidden files, which other programs may leave, are not parts."""
        files = (file for file in storage.list_names(self.folder) if not file.startswith("."))
        return {file.removesuffix(self.suffix) for file in files if file.endswith(self.suffix)}

    def read(self, name: str) -> Any:
        """Return the value of a JSON part."""
        return storage.read_json(self.path(name))

    def write(self, name: str, value: Any) -> None:
        """Store a value as a JSON part, in place of any part of that name."""
        storage.write_json(self.path(name), value, indent=None)

    def read_bytes(self, name: str) -> bytes:
        """Return a part's bytes."""
        return storage.read_bytes(self.path(name))

    def write_bytes(self, name: str, data: bytes) -> None:
        """Store bytes as a part, in place of any part of that name."""
        storage.write_bytes(self.path(name), data)

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file for a large part. The part is stored when the block ends without an error."""
        return storage.writing(self.path(name))

    def remove(self, name: str) -> None:
        """Remove a part, if it exists."""
        storage.remove(self.path(name))

    def remove_folder(self) -> None:
        """Remove the folder, with everything in it."""
        storage.remove(self.folder)

    def remove_partial_files(self) -> None:
        """Remove what killed writers left in the folder. Only the job that owns the folder may call this."""
        storage.remove_partial_files(self.folder)
