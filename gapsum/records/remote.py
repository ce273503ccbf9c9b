"""Reads a remote file, and carries on at the same byte after a dropped connection."""

import contextlib
import io
from collections.abc import Callable
from typing import Any, TypeVar

from gapsum.io import storage
from gapsum.io.retries import retrying
from gapsum.records.downloads import BLOCK_BYTES, Download, start_download
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")


def ask_store(path: str, action: Callable[[], T]) -> T:
    """Run `action` with retries, and turn what no retry can mend into a message."""
    with storage.reading_errors(path):
        return retrying(action, path)


class RemoteFile(io.RawIOBase):
    """One download serves for as long as the reading goes forward."""

    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0
        self._size: int | None = None
        self._connection = contextlib.ExitStack()
        self._download: Download | None = None
        # The download's latest piece, and where in the file it begins.
        self._piece, self._piece_start = memoryview(b""), 0
        ask_store(path, self._connect)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer, so that Parquet's steps back and forth seldom leave it."""
        filled = 0
        while filled < len(buffer) and (self._size is None or self._position < self._size):
            data = ask_store(self._path, self._fetch)[: len(buffer) - filled]
            if not data:
                break
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            self._position += len(data)
        return filled

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> Download:
        self._disconnect()
        # Without a size, the position may be the end, where a server refuses to begin.
        download = self._connection.enter_context(start_download(self._path, self._position if self._size else 0))
        if None not in (self._size, download.size) and download.size != self._size:
            raise GapsumError(f"{self._path} changed while it was being read. Run the command again.")
        self._download, self._size = download, self._size or download.size
        self._piece, self._piece_start = memoryview(b""), download.start
        return download

    def _disconnect(self) -> None:
        self._download = None
        with contextlib.suppress(Exception):  # Its connection may be broken in any way.
            self._connection.close()

    def _fetch(self) -> memoryview:
        """Some bytes from the position on; none at the end."""
        try:
            download = self._download
            if download is None or not 0 <= self._position - self._piece_start <= len(self._piece) + BLOCK_BYTES:
                download = self._connect()
            while self._position >= (end := self._piece_start + len(self._piece)):
                self._piece, self._piece_start = memoryview(next(download.pieces, b"")), end
                if not self._piece:
                    if self._size is not None:
                        raise ConnectionError("the connection closed early")
                    break
        except Exception:
            self._disconnect()
            raise
        return self._piece[self._position - self._piece_start :]
