"""Stored bytes to plain bytes: opening a file anywhere, and undoing its compression."""

import contextlib
import io
import os
import re
import select
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any

from gapsum.io import storage
from gapsum.io.services import is_http
from gapsum.records.downloads import BLOCK_BYTES
from gapsum.records.remote import RemoteFile
from gapsum.records.types import STDIN, place
from gapsum.runtime.errors import GapsumError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_CHUNK_BYTES = 1 << 17
# pzstd opens its files with one, and xopen does not know it for zstd.
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
# xopen takes these three letters alone for bzip2, but a text may begin with them.
_ONLY_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")


class Chunks(io.RawIOBase):
    """A stream of bytes that can be looked into first, then read once: by iterating, or through `buffered`."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._rest = filter(None, chunks)
        self._ahead: deque[bytes] = deque()
        self._unread = memoryview(b"")

    def peek(self, count: int) -> bytes:
        """The first `count` bytes; fewer only if there are no more."""
        held = sum(map(len, self._ahead))
        while held < count and (chunk := next(self._rest, b"")):
            self._ahead.append(chunk)
            held += len(chunk)
        return b"".join(self._ahead)[:count]

    def first_line(self, most: int) -> bytes:
        """It waits for nothing beyond that line."""
        head = self.peek(1) and b"".join(self._ahead)
        while b"\n" not in head and len(head) < most and self.peek(len(head) + 1) != head:
            head = b"".join(self._ahead)
        return head.partition(b"\n")[0]

    def __next__(self) -> bytes:
        return self._ahead.popleft() if self._ahead else next(self._rest)

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self, _CHUNK_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count


def format_suffix(path: str) -> str:
    """The suffix under any suffix of compression: ".jsonl" for "a.JSONL.gz"."""
    stem, suffix = os.path.splitext((path.partition("?")[0] if is_http(path) else path).lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


def open_stored(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if path == STDIN:
        return contextlib.nullcontext(sys.stdin.buffer)
    if storage.is_remote(path):
        return io.BufferedReader(RemoteFile(path), BLOCK_BYTES)
    with storage.reading_errors(path):
        return open(storage.absolute(path), "rb")


def chunks_of(file: Any) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def is_pipe(path: str) -> bool:
    """Or a terminal: what it has not given yet may be long in coming."""
    if path == STDIN:
        return not sys.stdin.buffer.seekable()
    return os.path.exists(path := storage.absolute(path)) and not (os.path.isfile(path) or os.path.isdir(path))


def chunks_as_they_come(pipe: Any) -> Iterator[bytes]:
    while chunk := pipe.read1(_CHUNK_BYTES):
        yield chunk
        # Python cannot exit while another thread waits within a read of standard input.
        with contextlib.suppress(OSError, ValueError):
            select.select([pipe], [], [])


def decompressed(stored: Chunks, path: str) -> Chunks:
    """The content of gzip, zstd, bzip2 or xz data, whatever the file's name. Other data is passed on as it is."""
    from xopen import xopen

    start, stream = stored.peek(10), stored.buffered()
    if not _ONLY_LIKE_BZIP2.match(start):
        # Without threads, no other program is started.
        plain = xopen(stream, "rb", threads=0, format="zst" if _SKIPPABLE_FRAME.match(start) else None)
        if plain is not stream:
            return Chunks(_checked(plain, path))
    if len(start) < 10 and path.lower().endswith(COMPRESSED_SUFFIXES):  # Shorter than any whole archive.
        raise GapsumError(f"{place(path)} is cut off: it has only {len(start)} bytes. Copy or download it again.")
    return Chunks(chunks_of(stream))


def _checked(plain: IO[bytes], path: str) -> Iterator[bytes]:
    try:
        yield from chunks_of(plain)
    except GapsumError:
        raise
    except EOFError as error:
        raise GapsumError(
            f"{place(path)} is cut off: its compressed data ends early. Copy or download it again."
        ) from error
    except Exception as error:  # Each decompressor has its own class.
        raise GapsumError(f"{place(path)} is damaged ({error}). Copy or download it again.") from error
