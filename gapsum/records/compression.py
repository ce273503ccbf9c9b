"""Opens a local file, a remote one or standard input as a stream of bytes, and undoes its compression."""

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
from gapsum.io.remote.services import is_http
from gapsum.records.remote import BLOCK_BYTES, RemoteFile
from gapsum.records.types import STDIN, format_location
from gapsum.runtime.errors import GapsumError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_CHUNK_BYTES = 1 << 17
# This many bytes show the kind of compression, and no whole archive is shorter.
_MAGIC_BYTES = 10
# pzstd begins its files with a skippable frame, which xopen does not recognize as zstd.
_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
# xopen takes the letters "BZh" alone for bzip2, but a text may begin with them.
_ONLY_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")


class Chunks(io.RawIOBase):
    """This stream of bytes can be peeked into, and then read once: by iterating, or through `buffered`."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._rest = filter(None, chunks)
        self._peeked: deque[bytes] = deque()
        self._unread = memoryview(b"")

    def peek(self, count: int) -> bytes:
        """Return the first `count` bytes, or fewer if the stream has no more."""
        held = sum(map(len, self._peeked))
        while held < count and (chunk := next(self._rest, b"")):
            self._peeked.append(chunk)
            held += len(chunk)
        return b"".join(self._peeked)[:count]

    def peek_line(self, max_bytes: int) -> bytes:
        """Return the first line without its end, and wait for nothing beyond that line."""
        head = b"".join(self._peeked)
        while b"\n" not in head and len(head) < max_bytes and (chunk := next(self._rest, b"")):
            self._peeked.append(chunk)
            head += chunk
        return head.partition(b"\n")[0]

    def skip_prefix(self, prefix: bytes) -> None:
        """Drop `prefix`, if the stream begins with it."""
        if self.peek(len(prefix)) == prefix:
            rest = b"".join(self._peeked).removeprefix(prefix)
            self._peeked = deque([rest] if rest else [])

    def __next__(self) -> bytes:
        return self._peeked.popleft() if self._peeked else next(self._rest)

    def buffered(self) -> IO[bytes]:
        """Return the stream as a binary file."""
        return io.BufferedReader(self, _CHUNK_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count


def format_suffix(path: str) -> str:
    """Return the suffix that names the format, under any suffix of compression: ".jsonl" for "a.JSONL.gz"."""
    if is_http(path):
        path = path.partition("?")[0]
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


def open_stored(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open a local file, a URL or standard input, to read its bytes as they are stored."""
    if path == STDIN:
        return contextlib.nullcontext(sys.stdin.buffer)
    if storage.is_remote(path):
        return io.BufferedReader(RemoteFile(path), BLOCK_BYTES)
    with storage.reading_errors(path):
        return open(storage.absolute(path), "rb")


def is_pipe(path: str) -> bool:
    """Tell whether `path` is a pipe or a terminal, whose further bytes may be long in coming."""
    if path == STDIN:
        return not sys.stdin.buffer.seekable()
    path = storage.absolute(path)
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def read_chunks(file: Any) -> Iterator[bytes]:
    """Yield the rest of a binary file in chunks."""
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def pipe_chunks(pipe: Any) -> Iterator[bytes]:
    """Yield the bytes of a pipe as they arrive, without waiting for a chunk to fill."""
    while chunk := pipe.read1(_CHUNK_BYTES):
        yield chunk
        # Wait here and not in `read1`: Python cannot exit while another thread is inside a read of standard input.
        with contextlib.suppress(OSError, ValueError):
            select.select([pipe], [], [])


def decompress(stored: Chunks, path: str) -> Chunks:
    """Return the content of gzip, zstd, bzip2 or xz data, whatever the file's name. Other data is passed on."""
    from xopen import xopen

    magic = stored.peek(_MAGIC_BYTES)
    stream = stored.buffered()
    if not _ONLY_LIKE_BZIP2.match(magic):
        # With threads=0, xopen starts no other program.
        content = xopen(stream, "rb", threads=0, format="zst" if _ZSTD_SKIPPABLE_FRAME.match(magic) else None)
        if content is not stream:
            return Chunks(_read_archive(content, path))
    if len(magic) < _MAGIC_BYTES and path.lower().endswith(COMPRESSED_SUFFIXES):
        raise GapsumError(
            f"{format_location(path)} is cut off: it has only {len(magic)} bytes. Copy or download it again."
        )
    return Chunks(read_chunks(stream))


def _read_archive(archive: IO[bytes], path: str) -> Iterator[bytes]:
    """Yield an archive's content, and turn the decompressor's errors into messages."""
    try:
        yield from read_chunks(archive)
    except GapsumError:
        raise
    except EOFError as error:
        raise GapsumError(
            f"{format_location(path)} is cut off: its compressed data ends early. Copy or download it again."
        ) from error
    except Exception as error:  # Each decompressor has its own class of error.
        raise GapsumError(f"{format_location(path)} is damaged ({error}). Copy or download it again.") from error
