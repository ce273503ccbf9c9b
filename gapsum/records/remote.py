"""Reads a remote file, and carries on at the same byte after a dropped connection.

The web and the Hugging Face hub limit the number of requests, so a file is downloaded in one request where possible.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from gapsum.io import storage
from gapsum.io.remote import services
from gapsum.io.remote.retries import with_retries
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")

BLOCK_BYTES = 8 << 20


class _Download(NamedTuple):
    """A download streams a file's bytes from `start` to the end."""

    start: int  # 0 where the server can only send the whole file.
    size: int | None  # The size of the whole file, if the server tells.
    pieces: Iterator[bytes]


def call_with_retries(path: str, action: Callable[[], T]) -> T:
    """Run `action` on the store of `path` with retries, and turn what no retry can mend into a GapsumError."""
    with storage.reading_errors(path):
        return with_retries(action, path)


class RemoteFile(io.RawIOBase):
    """Reads a remote file through one download for as long as the reading goes forward."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._position = 0
        self._size: int | None = None
        self._connection = contextlib.ExitStack()
        self._download: _Download | None = None
        # The download's latest piece, and where in the file that piece begins.
        self._piece = memoryview(b"")
        self._piece_start = 0
        call_with_retries(path, self._connect)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size or 0}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fill the whole buffer, so that Parquet's seeks back and forth seldom leave it."""
        filled = 0
        while filled < len(buffer) and (self._size is None or self._position < self._size):
            data = call_with_retries(self._path, self._fetch)[: len(buffer) - filled]
            if not data:
                break
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            self._position += len(data)
        return filled

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> _Download:
        """Start a new download at the current position."""
        self._disconnect()
        # Without a size, the position may be the file's end, where a server refuses to begin.
        start = self._position if self._size else 0
        download = self._connection.enter_context(_start_download(self._path, start))
        if None not in (self._size, download.size) and download.size != self._size:
            raise GapsumError(f"{self._path} changed while it was being read. Run the command again.")
        self._download = download
        self._size = self._size or download.size
        self._piece, self._piece_start = memoryview(b""), download.start
        return download

    def _disconnect(self) -> None:
        self._download = None
        with contextlib.suppress(Exception):  # The connection may be broken in any way.
            self._connection.close()

    def _fetch(self) -> memoryview:
        """Return some bytes from the current position on, or none at the end of the file."""
        try:
            download = self._download
            is_within_reach = 0 <= self._position - self._piece_start <= len(self._piece) + BLOCK_BYTES
            if download is None or not is_within_reach:
                download = self._connect()
            while self._position >= self._piece_start + len(self._piece):
                next_piece = memoryview(next(download.pieces, b""))
                self._piece_start += len(self._piece)
                self._piece = next_piece
                if not next_piece:
                    if self._size is not None:
                        raise ConnectionError("the connection closed early")
                    break
        except Exception:
            self._disconnect()
            raise
        return self._piece[self._position - self._piece_start :]


def _start_download(path: str, start: int) -> contextlib.AbstractContextManager[_Download]:
    if services.is_http(path):
        return _download_from_web(path, start)
    if services.is_hub(path) and not path.startswith("hf://buckets/"):
        return _download_from_hub(path, start)
    return _download_from_store(path, start)


@contextlib.contextmanager
def _download_from_store(path: str, start: int) -> Iterator[_Download]:
    store, inner = storage.filesystem(path)
    store.invalidate_cache(inner)
    with store.open(inner, "rb", block_size=BLOCK_BYTES, cache_type="none") as file:
        if start:
            file.seek(start)
        size = getattr(file, "size", None) or store.size(inner)
        yield _Download(start, size, iter(lambda: file.read(BLOCK_BYTES), b""))


@contextlib.contextmanager
def _download_from_web(path: str, start: int) -> Iterator[_Download]:
    """Download through fsspec's session, which has the user's options.

    fsspec's own files are not used, since they spend a request on the size first, and hide faults.
    """
    from fsspec.asyn import sync

    store, url = storage.filesystem(path)
    headers = store.kwargs.get("headers", {}) | _request_headers(start)
    options = store.kwargs | {"headers": headers, "auto_decompress": False, "raise_for_status": True}
    session = sync(store.loop, store.set_session)
    request = session.get(store.encode_url(url), **options)
    response = sync(store.loop, request.__aenter__)
    try:
        pieces = iter(lambda: sync(store.loop, response.content.readany), b"")
        yield _download_of_response(response.status, response.headers, pieces)
    finally:
        store.loop.call_soon_threadsafe(response.release)


@contextlib.contextmanager
def _download_from_hub(path: str, start: int) -> Iterator[_Download]:
    """Download by the file's URL. The hub's file system would list the file's folder first, in every process."""
    from huggingface_hub import hf_hub_url, hf_raise_for_status, parse_hf_uri
    from huggingface_hub.utils import build_hf_headers

    store, _ = storage.filesystem(path)
    file = parse_hf_uri(path)
    url = hf_hub_url(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision, endpoint=store.endpoint)
    headers = build_hf_headers(token=store.token) | _request_headers(start)
    with services.hub_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        hf_raise_for_status(response)
        yield _download_of_response(response.status_code, response.headers, response.iter_raw())


def _request_headers(start: int) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"}  # Positions must count stored bytes, so the server may not compress.
    if start:
        headers["Range"] = f"bytes={start}-"
    return headers


def _download_of_response(status: int, headers: Mapping[str, str], pieces: Iterator[bytes]) -> _Download:
    start, size = "0", headers.get("Content-Length", "")
    if status == 206:  # Partial content, as in "Content-Range: bytes 100-999/1000".
        span, _, size = headers["Content-Range"].removeprefix("bytes ").partition("/")
        start = span.partition("-")[0]
    return _Download(int(start), int(size) if size.isdecimal() else None, filter(None, pieces))
