"""Reads a file on an fsspec store, and carries on at the same byte after a dropped connection."""

import contextlib
import io
from collections.abc import Callable
from typing import Any, TypeVar

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")

REQUEST_BYTES = 8 << 20


def is_http(path: str) -> bool:
    """Whether `path` is a web address."""
    return path.startswith(("http://", "https://"))


def ask_store(path: str, action: Callable[[], T]) -> T:
    """Run `action` with retries, and turn what no retry can mend into a message."""

    def attempt() -> T:
        try:
            return action()
        except FileNotFoundError as error:
            # fsspec reports every HTTP failure as a missing file, a refused connection included.
            cause = error.__cause__
            status = getattr(cause, "status", None)
            if not is_http(path) or cause is None or status in (404, 410):
                raise
            if status in (401, 403):
                raise PermissionError(f"HTTP status {status}") from error
            raise ConnectionError(str(cause)) from error

    with storage.reading_errors(path):
        return storage.retrying(attempt, path)


class RemoteFile(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path = path
        self._file: Any = None
        self._size: int | None = None
        self._position = 0
        self._has_ranges = True
        self._store, self._inner = storage.filesystem(path)
        ask_store(path, self._connect)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._size is not None and self._position >= self._size:
            return 0
        data = ask_store(self._path, lambda: self._fetch(len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> None:
        options: dict[str, Any] = {"block_size": REQUEST_BYTES if self._has_ranges else 0, "cache_type": "none"}
        if is_http(self._path):
            options["headers"] = {"Accept-Encoding": "identity"}  # Positions must count stored bytes.
        self._store.invalidate_cache(self._inner)
        size = self._store.size(self._inner)
        if self._size is not None and size != self._size:
            raise GapsumError(f"{self._path} changed while it was being read. Run the command again.")
        self._size = size
        self._file = self._store.open(self._inner, "rb", **options)

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):  # Its connection may be broken in any way.
                file.close()

    def _fetch(self, count: int) -> bytes:
        try:
            if self._file is None or (not self._has_ranges and self._file.tell() > self._position):
                self._disconnect()
                self._connect()
            if self._has_ranges:
                self._file.seek(self._position)
            while (behind := self._position - self._file.tell()) > 0:
                if not self._file.read(min(behind, REQUEST_BYTES)):
                    raise ConnectionError("the connection closed early")
            data = self._file.read(count)
            if not data and self._size is not None:
                raise ConnectionError("the connection closed early")
        except Exception as error:
            self._disconnect()
            if isinstance(error, ValueError) and is_http(self._path):  # The server can only send the whole file.
                self._has_ranges = False
            raise
        return data
