"""Writes a command's result to the file that the user names, and replaces only what gapsum itself wrote."""

import os
import zlib
from collections.abc import Iterable

from gapsum.io import storage
from gapsum.io.tensor_file import checksum
from gapsum.runtime.errors import GapsumError

_HEAD_BYTES = 1024


def require_replaceable(path: str, mark: bytes) -> None:
    """Raise if there is a file at `path` that lacks the `mark` which gapsum puts near the start of its own."""
    if _has_contents(path) and mark not in storage.read_bytes(path, 0, _HEAD_BYTES):
        raise _foreign_file_error(path)


def write_output(path: str, parts: Iterable[bytes], mark: bytes | None = None, inputs: Iterable[str] = ()) -> None:
    """Write the parts to `path`, unless that would replace one of the `inputs` or a file that gapsum did not write.

    gapsum knows its own file by the `mark` near its start. For a format without a mark, a hidden file beside it records
    its checksum. A link stays a link, and a pipe or a device is written to directly.
    """
    target = _real_path(path)
    replaces_file = _has_contents(path)
    if replaces_file and target in map(_real_path, inputs):
        raise GapsumError(f"{path} is an input of this command. Choose another --out.")
    if mark:
        require_replaceable(path, mark)
    if _is_stream(path):
        with open(storage.absolute(path), "wb") as stream:
            stream.writelines(parts)
        return
    with storage.writing(target) as file:
        new_checksum = 0
        for part in parts:
            file.write(part)
            new_checksum = zlib.crc32(part, new_checksum)
        if not mark:
            old_checksum = checksum(target) if replaces_file else new_checksum
            _record_checksums(path, new_checksum, old_checksum)


def _record_checksums(path: str, new_checksum: int, old_checksum: int) -> None:
    """Record the checksums of a file that is about to be replaced. Raise if its old contents are not gapsum's.

    Both are recorded, so that the file is still known if the process is killed before it is replaced.
    """
    folder, _, name = _real_path(path).rpartition("/")
    record = f"{folder}/.{name}.crc32"
    if old_checksum != new_checksum:
        known_checksums = storage.read_json(record) if storage.exists(record) else []
        if old_checksum not in known_checksums:
            raise _foreign_file_error(path)
    storage.write_json(record, [new_checksum, old_checksum], indent=None)


def _foreign_file_error(path: str) -> GapsumError:
    return GapsumError(f"{path} exists, and is not known as this command's output. Remove it, or choose another --out.")


def _real_path(path: str) -> str:
    """Return the absolute path, with any links followed."""
    return path if storage.is_remote(path) else os.path.realpath(storage.absolute(path))


def _is_stream(path: str) -> bool:
    """Return whether the path is a pipe or a device."""
    path = storage.absolute(path)
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _has_contents(path: str) -> bool:
    """Return whether the path is a file that is not empty."""
    return not _is_stream(path) and storage.exists(path) and bool(storage.read_bytes(path, 0, 1))
