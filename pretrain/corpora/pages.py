"""The pages of the input: web archives, and every format of the one reader."""

import contextlib
import importlib
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.io import storage
from gapsum.io.services import is_common_crawl
from gapsum.records import MAX_RECORD_BYTES, UTF_8, CorpusFile, Rejected, find_files, read_documents, read_lines
from gapsum.records.compression import Chunks, decompress, open_stored, read_chunks
from gapsum.runtime.errors import GapsumError

_ARCHIVE_NAME = re.compile(r".*\.(warc|wet)(\.\w+)*", re.IGNORECASE)
_LIST_NAME = re.compile(r".*\.paths(\.gz)?")
_CRAWLS = "crawl-data/"
_CHUNK_SIZE = re.compile(rb"(?:\r\n)?([0-9a-fA-F]{1,8})(?:;[^\r]*)?\r\n")
_RECORD_END = b"\r\n\r\n"


@dataclass(frozen=True)
class Page:
    content: str | bytes  # Text, or the bytes of an HTML page.
    url: str = ""
    timestamp: str = ""
    # As the server gave it.
    content_type: str | None = None
    # The rule that removes it unread.
    unusable: str | None = None

    def html(self) -> str:
        """Decoded as a browser does it, except that UTF-8 is believed over a label: old servers mislabel it."""
        assert isinstance(self.content, bytes)
        if not self.content.isascii():
            with contextlib.suppress(UnicodeDecodeError):
                return self.content.decode("utf-8-sig")
        return crawl_library("w3lib.encoding").html_to_unicode(self.content_type, self.content)[1]


def crawl_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise GapsumError(
            f"This needs {name.partition('.')[0]} ({error}). In gapsum's folder, run: pip install '.[crawl]'"
        ) from error


def input_files(inputs: Sequence[str], max_files: int | None, encoding: str = UTF_8) -> list[CorpusFile]:
    files = (file for given in inputs for file in _found(_listed(given, encoding)[:max_files], max_files))
    return list({file.path: file for file in files}.values())


def _found(paths: list[str], max_files: int | None) -> list[CorpusFile]:
    """Common Crawl lists up to 100,000 files of about one size, which never change. Only the first is asked for."""
    is_crawl = all(is_common_crawl(path) and _ARCHIVE_NAME.fullmatch(path) and "*" not in path for path in paths)
    files = find_files(paths[:1] if is_crawl else paths, max_files, also=_ARCHIVE_NAME)
    return files + [CorpusFile(path, files[0].size, size_is_guessed=True) for path in paths[1:] if is_crawl]


def _listed(argument: str, encoding: str) -> list[str]:
    """Common Crawl's lists name files from the root of its store, where the list's own `crawl-data/` begins."""
    if not _LIST_NAME.fullmatch(argument):
        return [argument]
    path = storage.absolute(argument)
    folder = path.rpartition("/")[0]
    crawl_root = path.rpartition(f"/{_CRAWLS}")[0] or folder

    def located(line: str) -> str:
        if "://" in line or line.startswith("/"):
            return line
        return storage.join(crawl_root if line.startswith(_CRAWLS) else folder, line)

    if not (files := [located(line) for line in map(str.strip, read_lines(path, encoding=encoding)) if line]):
        raise GapsumError(f"{argument} lists no files.")
    return files


def read_pages(path: str, text_field: str | None, encoding: str = UTF_8) -> Iterator[Page | Rejected]:
    """Yield the pages of a web archive, or the documents of any other file as pages."""
    with open_stored(path) as file:
        plain = decompress(Chunks(read_chunks(file)), path)
        if plain.peek(5) == b"WARC/":
            yield from _archived(plain if b"\r\n" in plain.peek(12) else Chunks(_mended(plain)), path)
            return
    for item in read_documents(path, text_field, others=("url", "timestamp", "date"), encoding=encoding):
        if isinstance(item, Rejected):
            yield item
        else:
            url, timestamp, date = item.others
            yield Page(item.text, url, timestamp or date)


def _mended(plain: Chunks) -> Iterator[bytes]:
    """An archive that was saved as text has lost its CRLFs, and so its lengths. Records then end at the next header."""
    lines: list[bytes] = []
    for line in itertools.chain(plain.buffered(), [b"WARC/1.0\n"]):
        if lines and line in (b"WARC/1.0\n", b"WARC/1.1\n"):
            head, _, body = b"".join(lines).partition(b"\n\n")
            fields = [field for field in head.split(b"\n") if not field.lower().startswith(b"content-length:")]
            yield b"\r\n".join([*fields, b"Content-Length: %d" % len(body), b"", body]) + _RECORD_END
            lines = []
        lines.append(line)


class _Watched:
    """FastWARC ends silently where an archive is cut off or stops making sense, so its input is watched."""

    def __init__(self, plain: Chunks) -> None:
        self._stream, self.size, self.last = plain.buffered(), 0, b""
        self.failure: GapsumError | None = None

    def read(self, count: int) -> bytes:
        try:
            data = self._stream.read(count)
        except GapsumError as error:
            self.failure, data = error, b""
        self.size += len(data)
        self.last = (self.last + data[-4:])[-4:]
        return data

    def tell(self) -> int:
        return self.size


def _archived(plain: Chunks, path: str) -> Iterator[Page]:
    warc, stream, damage = crawl_library("fastwarc.warc"), _Watched(plain), None
    try:
        for record in warc.ArchiveIterator(stream, parse_http=True, auto_decode="none"):
            if "WARC-Type" not in record.headers:
                damage = "a record has no type"
            if (kind := record.headers.get("WARC-Type")) in ("response", "resource", "conversion"):
                yield _page(record, kind)
    except (OSError, ValueError) as error:
        damage = str(error)
    if stream.failure:
        raise stream.failure
    if damage or stream.read(1) or stream.last != _RECORD_END:
        raise GapsumError(f"{path} is cut off or damaged{f' ({damage})' if damage else ''}. Download it again.")


def _page(record: Any, kind: str) -> Page:
    url, timestamp = record.headers.get("WARC-Target-URI", "").strip("<>"), record.headers.get("WARC-Date", "")
    http = record.http_headers if record.is_http else None
    media = (record.headers if http is None else http).get("Content-Type") or "html"
    unusable = None
    if record.content_length > MAX_RECORD_BYTES:
        unusable = "over 10 MB"
    elif kind == "response" and (http is None or http.status_code != 200):
        unusable = "HTTP status"
    elif kind != "conversion" and "html" not in media.lower():
        unusable = "not HTML"
    if unusable:
        return Page("", url, timestamp, unusable=unusable)
    content = record.reader.read()
    if kind == "conversion":
        return Page(content.decode(errors="replace"), url, timestamp)
    return Page(content if http is None else _decoded(content, http), url, timestamp, media)


def _decoded(body: bytes, http: Any) -> bytes:
    """Crawlers often decode a body and keep its headers, so a body that does not decode is taken as it is."""
    if "chunked" in http.get("Transfer-Encoding", "").lower():
        chunks, place = [], 0
        while size := _CHUNK_SIZE.match(body, place):
            place = size.end() + int(size[1], 16)
            chunks.append(body[size.end() : place])
            if place > len(body):
                break
        body = b"".join(chunks) or body
    encoding = http.get("Content-Encoding", "").strip().lower()
    with contextlib.suppress(Exception):  # Each library has its own class.
        if encoding in ("gzip", "x-gzip", "deflate"):
            return zlib.decompressobj(wbits=47).decompress(body, MAX_RECORD_BYTES)
        if encoding == "br":
            return crawl_library("brotli").Decompressor().process(body, output_buffer_limit=MAX_RECORD_BYTES) or body
        if encoding == "zstd":
            return decompress(Chunks([body]), "").buffered().read(MAX_RECORD_BYTES)
    return body
