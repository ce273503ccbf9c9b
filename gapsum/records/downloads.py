"""A remote file's bytes from some place to its end: in one request on the web and the hub, which count requests."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gapsum.io import services, storage

BLOCK_BYTES = 8 << 20


class Download(NamedTuple):
    start: int  # 0 where the server can only send the whole file.
    size: int | None  # Of the whole file, if the server tells.
    pieces: Iterator[bytes]


def start_download(path: str, start: int) -> contextlib.AbstractContextManager[Download]:
    if services.is_http(path):
        return _from_web(path, start)
    if services.is_hub(path) and not path.startswith("hf://buckets/"):
        return _from_hub(path, start)
    return _from_store(path, start)


@contextlib.contextmanager
def _from_store(path: str, start: int) -> Iterator[Download]:
    store, inner = storage.filesystem(path)
    store.invalidate_cache(inner)
    with store.open(inner, "rb", block_size=BLOCK_BYTES, cache_type="none") as file:
        if start:
            file.seek(start)
        size = getattr(file, "size", None) or store.size(inner)
        yield Download(start, size, iter(lambda: file.read(BLOCK_BYTES), b""))


@contextlib.contextmanager
def _from_web(path: str, start: int) -> Iterator[Download]:
    """Through fsspec's session, which has the user's options. Its own files ask for the size first, and hide faults."""
    from fsspec.asyn import sync

    store, url = storage.filesystem(path)
    headers = store.kwargs.get("headers", {}) | _headers(start)
    options = store.kwargs | {"headers": headers, "auto_decompress": False, "raise_for_status": True}
    request = sync(store.loop, store.set_session).get(store.encode_url(url), **options)
    response = sync(store.loop, request.__aenter__)
    try:
        pieces = iter(lambda: sync(store.loop, response.content.readany), b"")
        yield _answered(response.status, response.headers, pieces)
    finally:
        store.loop.call_soon_threadsafe(response.release)


@contextlib.contextmanager
def _from_hub(path: str, start: int) -> Iterator[Download]:
    """The hub's file system would list the file's folder first, in every process."""
    from huggingface_hub import hf_hub_url, hf_raise_for_status, parse_hf_uri
    from huggingface_hub.utils import build_hf_headers

    store, file = storage.filesystem(path)[0], parse_hf_uri(path)
    url = hf_hub_url(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision, endpoint=store.endpoint)
    headers = build_hf_headers(token=store.token) | _headers(start)
    with services.hub_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        hf_raise_for_status(response)
        yield _answered(response.status_code, response.headers, response.iter_raw())


def _headers(start: int) -> dict[str, str]:
    """Positions must count stored bytes."""
    return {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})


def _answered(status: int, headers: Mapping[str, str], pieces: Iterator[bytes]) -> Download:
    start, size = "0", headers.get("Content-Length", "")
    if status == 206:
        span, _, size = headers["Content-Range"].removeprefix("bytes ").partition("/")
        start = span.partition("-")[0]
    return Download(int(start), int(size) if size.isdecimal() else None, filter(None, pieces))
