"""Files that a command writes where the user says. They replace only what gapsum itself wrote."""

import os
import zlib
from collections.abc import Iterable

from gapsum.io import storage
from gapsum.io.tensor_file import checksum
from gapsum.runtime.errors import GapsumError

_HEAD_BYTES = 1024


def require_replaceable(path: str, mark: bytes) -> None:
    """For a format whose files have `mark` near their start."""
    if _holds_something(path) and mark not in storage.read_bytes(path, 0, _HEAD_BYTES):
        raise _not_ours(path)


def write_output(path: str, parts: Iterable[bytes], mark: bytes | None = None, inputs: Iterable[str] = ()) -> None:
    """A link stays a link, and a pipe or a device is written to. Without a mark, a hidden file notes the checksum."""
    target, is_taken = _resolved(path), _holds_something(path)
    if is_taken and target in map(_resolved, inputs):
        raise GapsumError(f"{path} is an input of this command. Choose another --out.")
    if mark:
        require_replaceable(path, mark)
    is_stream, crc = _is_stream(path), 0
    with open(storage.absolute(path), "wb") if is_stream else storage.writing(target) as file:
        for part in parts:
            file.write(part)
            crc = zlib.crc32(part, crc)
        if not mark and not is_stream:
            _note_checksum(path, crc, checksum(target) if is_taken else crc)


def _note_checksum(path: str, new: int, old: int) -> None:
    """Both are noted, so that a kill before the file is replaced leaves it known."""
    folder, _, name = _resolved(path).rpartition("/")
    note = f"{folder}/.{name}.crc32"
    if old != new and old not in (storage.read_json(note) if storage.exists(note) else ()):
        raise _not_ours(path)
    storage.write_json(note, [new, old], indent=None)


def _not_ours(path: str) -> GapsumError:
    return GapsumError(f"{path} exists, and is not known as this command's output. Remove it, or choose another --out.")


def _resolved(path: str) -> str:
    return path if storage.is_remote(path) else os.path.realpath(storage.absolute(path))


def _is_stream(path: str) -> bool:
    path = storage.absolute(path)
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _holds_something(path: str) -> bool:
    return not _is_stream(path) and storage.exists(path) and bool(storage.read_bytes(path, 0, 1))
