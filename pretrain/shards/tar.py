"""Writes a webdataset tar, and beside it the index through which single examples are read."""

import hashlib
import zlib
from collections.abc import Sequence

import numpy as np

from gapsum.io import storage
from pretrain.shards.member import MEMBER_EXTENSION

# The index has an entry for each member, in order: where its data begins in the tar, its length, and its CRC-32.
INDEX_ENTRY = np.dtype([("offset", "<u8"), ("length", "<u4"), ("crc", "<u4")])

_BLOCK_BYTES = 512
_RECORD_BYTES = 20 * _BLOCK_BYTES
_MEMBERS_PER_WRITE = 256
# These are the constant fields of a ustar header: mode and owners; mtime; type, link name and magic.
_AFTER_NAME = b"0000644\0" + b"0000000\0" * 2
_AFTER_SIZE = b"00000000000\0"
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(356, b"\0")
_CONSTANT_SUM = sum(_AFTER_NAME + _AFTER_SIZE + b" " * 8 + _AFTER_CHECKSUM)


def tar_file(name: str) -> str:
    """Return the file name of the tar with this name."""
    return f"{name}.tar"


def index_file(name: str) -> str:
    """Return the file name of the tar's index."""
    return f"{name}.idx"


def write_tar(folder: str, name: str, members: Sequence[bytes]) -> tuple[int, str, str]:
    """Write the tar and its index, and return the tar's size, the tar's SHA-256, and the index's SHA-256."""
    digest, entries, position = hashlib.sha256(), [], 0
    with storage.writing(storage.join(folder, tar_file(name))) as file:

        def write(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        for first in range(0, len(members), _MEMBERS_PER_WRITE):
            pieces = []
            for number, member in enumerate(members[first : first + _MEMBERS_PER_WRITE], first):
                padding = -len(member) % _BLOCK_BYTES
                header = _header(f"{name}-{number:06d}.{MEMBER_EXTENSION}", len(member))
                pieces += [header, member, bytes(padding)]
                entries.append((position + _BLOCK_BYTES, len(member), zlib.crc32(member)))
                position += _BLOCK_BYTES + len(member) + padding
            write(b"".join(pieces))
        # A tar ends in two empty blocks, and is padded to a whole number of records.
        end_bytes = 2 * _BLOCK_BYTES
        end_bytes += -(position + end_bytes) % _RECORD_BYTES
        write(bytes(end_bytes))
    index = np.array(entries, INDEX_ENTRY).tobytes()
    storage.write_bytes(storage.join(folder, index_file(name)), index)
    return position + end_bytes, digest.hexdigest(), hashlib.sha256(index).hexdigest()


def _header(name: str, size: int) -> bytes:
    """Return a member's header, the same as `webdataset.TarWriter` writes.

    That class takes five times as long, and would load torch into every worker.
    """
    name_field, size_field = name.encode(), b"%011o\0" % size
    checksum = b"%06o\0 " % (_CONSTANT_SUM + sum(name_field) + sum(size_field))
    return b"".join([name_field.ljust(100, b"\0"), _AFTER_NAME, size_field, _AFTER_SIZE, checksum, _AFTER_CHECKSUM])
