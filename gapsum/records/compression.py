"""Stored bytes to plain bytes: opening a file anywhere, and undoing its compression."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from gapsum.io import storage
from gapsum.records.remote import REQUEST_BYTES, RemoteFile
from gapsum.records.types import STDIN, place
from gapsum.runtime.errors import GapsumError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_CHUNK_BYTES = 1 << 17
# zstandard cannot cap the output of a call, and 4 bytes may stand for 128 KB; this step caps it at 8 MB.
_ZSTD_STEP = 256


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


def open_stored(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if path == STDIN:
        return contextlib.nullcontext(sys.stdin.buffer)
    if storage.is_remote(path):
        return io.BufferedReader(RemoteFile(path), REQUEST_BYTES)
    with storage.reading_errors(path):
        return open(storage.absolute(path), "rb")


def chunks_of(file: Any) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def _unzstd(file: IO[bytes]) -> Iterator[bytes]:
    """zstandard's own stream reader ends silently where a file is cut off."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # Accept `zstd --long=31`.
    frame = None
    data = b""
    try:
        while data := data or file.read(_ZSTD_STEP):
            frame = frame or decompressor.decompressobj()
            plain = frame.decompress(data)
            for start in range(0, len(plain), _CHUNK_BYTES):
                yield plain[start : start + _CHUNK_BYTES]
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    except zstandard.ZstdError as error:
        raise OSError(str(error)) from error
    if frame is not None:
        raise EOFError


_COMPRESSIONS: dict[str, tuple[bytes, Callable[[IO[bytes]], Iterator[bytes]]]] = {
    "gzip": (rb"\x1f\x8b", lambda file: chunks_of(gzip.GzipFile(fileobj=file))),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _unzstd),  # The second is a skippable frame.
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", lambda file: chunks_of(bz2.BZ2File(file))),
    "xz": (rb"\xfd7zXZ\x00", lambda file: chunks_of(lzma.LZMAFile(file))),  # noqa: SIM115
}


def decompressed(stored: Chunks, path: str) -> Chunks:
    start = stored.peek(10)
    for name, (magic, expand) in _COMPRESSIONS.items():
        if re.match(magic, start):
            return Chunks(_checked(expand(stored.buffered()), name, path))
    if len(start) < 10 and path.lower().endswith(COMPRESSED_SUFFIXES):  # Shorter than any whole archive.
        raise GapsumError(f"{place(path)} is cut off: it has only {len(start)} bytes. Copy or download it again.")
    return stored


def _checked(chunks: Iterator[bytes], name: str, path: str) -> Iterator[bytes]:
    try:
        yield from chunks
    except EOFError as error:
        raise GapsumError(
            f"{place(path)} is cut off: its {name} data ends early. Copy or download it again."
        ) from error
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise GapsumError(f"{place(path)} is damaged ({name}: {error}). Copy or download it again.") from error
