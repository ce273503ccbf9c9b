"""Finds the input files of a corpus, and reads them as pages: web archives, and every format of `gapsum.records`."""

import contextlib
import importlib
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.io import storage
from gapsum.io.remote.services import is_common_crawl
from gapsum.records import MAX_RECORD_BYTES, UTF_8, CorpusFile, Rejected, find_files, read_documents, read_lines
from gapsum.records.compression import Chunks, decompress, open_stored, read_chunks
from gapsum.runtime.errors import GapsumError

_ARCHIVE_NAME = re.compile(r".*\.(warc|wet)(\.\w+)*", re.IGNORECASE)
_LIST_NAME = re.compile(r".*\.paths(\.gz)?")
_CRAWL_FOLDER = "crawl-data/"
_CHUNK_SIZE = re.compile(rb"(?:\r\n)?([0-9a-fA-F]{1,8})(?:;[^\r]*)?\r\n")
_RECORD_END = b"\r\n\r\n"


@dataclass(frozen=True)
class Page:
    """Holds one page of a crawl, or one document of any other file."""

    content: str | bytes  # This is text, or the bytes of an HTML page.
    url: str = ""
    timestamp: str = ""
    # This is the server's Content-Type header.
    content_type: str | None = None
    # This names the rule that removes the page without reading it, if one does.
    unusable: str | None = None

    def html(self) -> str:
        """Decode the page as a browser does, except that valid UTF-8 overrules a label, which old servers get wrong."""
        assert isinstance(self.content, bytes)
        if not self.content.isascii():
            with contextlib.suppress(UnicodeDecodeError):
                return self.content.decode("utf-8-sig")
        return import_crawl_library("w3lib.encoding").html_to_unicode(self.content_type, self.content)[1]


def import_crawl_library(name: str) -> Any:
    """Import a module of the extra `crawl`, and say how to install that if it is missing."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise GapsumError(
            f"This needs {name.partition('.')[0]} ({error}). In gapsum's folder, run: pip install '.[crawl]'"
        ) from error


def names_web_archives(path: str) -> bool:
    """Return whether a path names a web archive, or a list of them."""
    return bool(_ARCHIVE_NAME.fullmatch(path) or _LIST_NAME.fullmatch(path))


def input_files(inputs: Sequence[str], max_files: int | None, encoding: str = UTF_8) -> list[CorpusFile]:
    """Return the files of all inputs in order, each only once. A `.paths` list stands for the files that it names."""
    files_by_path = {}
    for argument in inputs:
        paths = _read_path_list(argument, encoding) if _LIST_NAME.fullmatch(argument) else [argument]
        for file in _find_input_files(paths[:max_files], max_files):
            files_by_path[file.path] = file
    return list(files_by_path.values())


def _find_input_files(paths: list[str], max_files: int | None) -> list[CorpusFile]:
    """Return the files at these paths, with their sizes.

    Common Crawl lists up to 100,000 files of about one size, which never change. So only the first one's size is asked
    for, and stands for the others.
    """
    is_crawl = all(is_common_crawl(path) and _ARCHIVE_NAME.fullmatch(path) and "*" not in path for path in paths)
    if not is_crawl:
        return find_files(paths, max_files, also=_ARCHIVE_NAME)
    files = find_files(paths[:1], max_files, also=_ARCHIVE_NAME)
    return files + [CorpusFile(path, files[0].size, size_is_guessed=True) for path in paths[1:]]


def _read_path_list(argument: str, encoding: str) -> list[str]:
    """Return the full paths of the files that a `.paths` list names.

    A relative path starts at the list's folder. But Common Crawl's lists name files from the root of its store, which
    is where the `crawl-data/` in the list's own path begins.
    """
    list_path = storage.absolute(argument)
    folder = list_path.rpartition("/")[0]
    crawl_root = list_path.rpartition(f"/{_CRAWL_FOLDER}")[0] or folder
    paths = []
    for line in map(str.strip, read_lines(list_path, encoding=encoding)):
        if "://" in line or line.startswith("/"):
            paths.append(line)
        elif line.startswith(_CRAWL_FOLDER):
            paths.append(storage.join(crawl_root, line))
        elif line:
            paths.append(storage.join(folder, line))
    if not paths:
        raise GapsumError(f"{argument} lists no files.")
    return paths


def read_pages(path: str, text_field: str | None, encoding: str = UTF_8) -> Iterator[Page | Rejected]:
    """Yield the pages of a web archive, or the documents of any other file as pages."""
    with open_stored(path) as file:
        content_chunks = decompress(Chunks(read_chunks(file)), path)
        if content_chunks.peek(5) == b"WARC/":
            if b"\r\n" not in content_chunks.peek(12):
                content_chunks = Chunks(_restore_line_ends(content_chunks))
            yield from _read_archive(content_chunks, path)
            return
    for item in read_documents(path, text_field, others=("url", "timestamp", "date"), encoding=encoding):
        if isinstance(item, Rejected):
            yield item
        else:
            url, timestamp, date = item.others
            yield Page(item.text, url, timestamp or date)


def _restore_line_ends(content_chunks: Chunks) -> Iterator[bytes]:
    """Yield the records of an archive that was saved as text, with CRLFs and correct lengths.

    Such an archive has lost its CRLFs, so its lengths are wrong. A record then ends where the next header begins.
    """
    lines: list[bytes] = []
    for line in itertools.chain(content_chunks.buffered(), [b"WARC/1.0\n"]):
        if lines and line in (b"WARC/1.0\n", b"WARC/1.1\n"):
            head, _, body = b"".join(lines).partition(b"\n\n")
            fields = [field for field in head.split(b"\n") if not field.lower().startswith(b"content-length:")]
            yield b"\r\n".join([*fields, b"Content-Length: %d" % len(body), b"", body]) + _RECORD_END
            lines = []
        lines.append(line)


class _WatchedStream:
    """Feeds FastWARC, and remembers the last bytes and any error.

    FastWARC ends silently where an archive is cut off or stops making sense, so its input must show that.
    """

    def __init__(self, content_chunks: Chunks) -> None:
        self._stream = content_chunks.buffered()
        self.size = 0
        self.last_bytes = b""
        self.failure: GapsumError | None = None

    def read(self, count: int) -> bytes:
        """Return up to `count` bytes. After an error, keep that in `failure` and return no bytes."""
        try:
            data = self._stream.read(count)
        except GapsumError as error:
            self.failure, data = error, b""
        self.size += len(data)
        self.last_bytes = (self.last_bytes + data[-4:])[-4:]
        return data

    def tell(self) -> int:
        """Return the number of bytes read so far."""
        return self.size


def _read_archive(content_chunks: Chunks, path: str) -> Iterator[Page]:
    """Yield the pages of a WARC or WET file, and raise if it is cut off or damaged."""
    warc = import_crawl_library("fastwarc.warc")
    stream = _WatchedStream(content_chunks)
    damage = None
    try:
        for record in warc.ArchiveIterator(stream, parse_http=True, auto_decode="none"):
            if "WARC-Type" not in record.headers:
                damage = "a record has no type"
            record_type = record.headers.get("WARC-Type")
            if record_type in ("response", "resource", "conversion"):
                yield _page_from_record(record, record_type)
    except (OSError, ValueError) as error:
        damage = str(error)
    if stream.failure:
        raise stream.failure
    if damage or stream.read(1) or stream.last_bytes != _RECORD_END:
        detail = f" ({damage})" if damage else ""
        raise GapsumError(f"{path} is cut off or damaged{detail}. Download it again.")


def _page_from_record(record: Any, record_type: str) -> Page:
    """Return the page in a record of FastWARC. A record that cannot be a page of text is marked as unusable."""
    url = record.headers.get("WARC-Target-URI", "").strip("<>")
    timestamp = record.headers.get("WARC-Date", "")
    http = record.http_headers if record.is_http else None
    headers = record.headers if http is None else http
    content_type = headers.get("Content-Type") or "html"
    unusable = None
    if record.content_length > MAX_RECORD_BYTES:
        unusable = "over 10 MB"
    elif record_type == "response" and (http is None or http.status_code != 200):
        unusable = "HTTP status"
    elif record_type != "conversion" and "html" not in content_type.lower():
        unusable = "not HTML"
    if unusable:
        return Page("", url, timestamp, unusable=unusable)
    content = record.reader.read()
    if record_type == "conversion":
        return Page(content.decode(errors="replace"), url, timestamp)
    if http is not None:
        content = _decode_http_body(content, http)
    return Page(content, url, timestamp, content_type)


def _decode_http_body(body: bytes, http: Any) -> bytes:
    """Undo the chunking and the compression that the HTTP headers name.

    Crawlers often decode a body and keep its headers, so a body that does not decode is returned as it is.
    """
    if "chunked" in http.get("Transfer-Encoding", "").lower():
        chunks, position = [], 0
        while size_line := _CHUNK_SIZE.match(body, position):
            position = size_line.end() + int(size_line[1], 16)
            chunks.append(body[size_line.end() : position])
            if position > len(body):
                break
        body = b"".join(chunks) or body
    encoding = http.get("Content-Encoding", "").strip().lower()
    with contextlib.suppress(Exception):  # Each library raises its own class of error.
        if encoding in ("gzip", "x-gzip", "deflate"):
            return zlib.decompressobj(wbits=47).decompress(body, MAX_RECORD_BYTES)
        if encoding == "br":
            return (
                import_crawl_library("brotli").Decompressor().process(body, output_buffer_limit=MAX_RECORD_BYTES)
                or body
            )
        if encoding == "zstd":
            return decompress(Chunks([body]), "").buffered().read(MAX_RECORD_BYTES)
    return body
