"""An open file as lines of text, whatever its compression, encoding and line ends.

The encoding is not left to a detector such as chardet or charset-normalizer. They name one encoding for a whole sample,
so one bad byte turns a UTF-8 file into Windows-1252 without a word, where here it costs only its record.
"""

import codecs
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import IO

from gapsum.records.compression import Chunks, chunks_as_they_come, chunks_of, decompressed, is_pipe, open_stored
from gapsum.records.types import MAX_RECORD_BYTES, READING, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

HEAD_BYTES = 1 << 16
NOT_UTF8 = "the text is not valid UTF-8; save the file as UTF-8, or convert it with iconv"

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16, whose mark it begins with.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or export it as CSV",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as xlsx without a password, or as CSV",
    rb"(?s).{257}ustar[\x00 ][0 ]": "a tar archive. Unpack it and name the folder",
    rb"%PDF-": "a PDF file. Extract its text first",
    rb"WARC/\d": "a web archive. Make a corpus of it first, with `gapsum corpus`",
    rb"PAR1\x15": "a compressed Parquet file. Decompress it first",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Export it as Parquet or JSON Lines",
    rb"version https://git-lfs": "a Git LFS pointer, without the data. Run `git lfs pull`",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY": "a 7z, RAR, LZ4 or Snappy archive. Unpack it first",
    rb"SQLite format 3\0": "an SQLite database. Export the table as CSV or JSON Lines",
    rb"\x80[\x02-\x05]|\x93NUMPY|\x89HDF|Obj\x01": "a pickle, or a NumPy, HDF5 or Avro file. Export it as JSON Lines",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image. Extract its text first",
}
# These are looked for after decoding, since they may have a byte-order mark.
_MARKUP = {
    rb"\s*\{\\rtf": "an RTF document. Save it as plain text",
    rb"%!PS": "a PostScript file. Extract its text first",
    rb"(?is)\s*(?><!--.*?-->\s*)*<(!doctype |\?xml\s|(html|head|body|meta|rss)[\s>])": (
        "HTML or XML. Extract its text, or check the download"
    ),
}
_CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])
# Runs of high bytes are other scripts; the rest are bytes that Mac and DOS code pages use for small letters.
_NOT_WESTERN = re.compile(rb"[\x80-\x9f\xa1-\xff]{4}|[a-z][\x81-\x84\x86-\x8f]|[a-z][\xd0-\xd5][a-z]")


class Source:
    def __init__(self, path: str, file: IO[bytes], reading: int) -> None:
        self.path = path
        self.reading = reading
        self.file = file
        self.is_pipe = is_pipe(path)
        self.stored = Chunks(chunks_as_they_come(file) if self.is_pipe else chunks_of(file))
        self._western: bool | None = None  # Whether lines that are not UTF-8 are Windows-1252; None until known.

    @functools.cached_property
    def text(self) -> Chunks:
        """The content in UTF-8 (not yet validated), without a byte-order mark and with "\\n" as line end."""
        plain = decompressed(self.stored, self.path)
        start = plain.peek(4096)
        self._refuse(_FOREIGN, start)
        encoding = _declared_encoding(start)
        if encoding is not None:
            self._western = False
            plain = Chunks(_as_utf8(plain, encoding, self.path))
        head = plain.peek(HEAD_BYTES)
        self._refuse(_MARKUP, head)
        if len(head) - len(head.translate(None, _CONTROLS)) > 4 + len(head) // 20:
            raise GapsumError(
                f"{place(self.path)} is not text. The formats are JSON Lines, JSON, Parquet, CSV, TSV, xlsx and text."
            )
        if not head.isascii() and _is_utf8(head):
            self._western = False
        # Among "\n" line ends a lone "\r" is left alone, or line-parallel files would fall out of step.
        return Chunks(with_line_feeds(plain, lone_returns=b"\n" not in head.rstrip() and b"\r" in head.rstrip()))

    def _refuse(self, formats: dict[bytes, str], start: bytes) -> None:
        for magic, what in formats.items():
            if re.match(magic, start):
                raise GapsumError(f"{place(self.path)} is {what}.")

    def raw_lines(self) -> Iterator[bytes | None]:
        """Each line with its end; None for one that is over the limit, which is passed by in pieces."""
        read = self.text.buffered().readline
        while line := read(MAX_RECORD_BYTES + 1):
            if len(line) <= MAX_RECORD_BYTES or line.endswith(b"\n"):
                yield line
                continue
            while (line := read(HEAD_BYTES)) and not line.endswith(b"\n"):
                pass
            yield None

    def decode(self, line: bytes) -> str | None:
        """The line as text; None if its encoding is unknown."""
        try:
            text = line.decode()
        except UnicodeDecodeError:
            return self._decode_western(line)
        if self._western is None and len(text) < len(line):
            self._western = False
        return text.removeprefix("\ufeff")  # Joined files have marks in the middle.

    def _decode_western(self, line: bytes) -> str | None:
        if self._western is None:
            self._western = line.decode(errors="ignore").isascii() and not _NOT_WESTERN.search(line)
            if self._western:
                warn(f"{place(self.path)} is not UTF-8 and is read as Windows-1252. If it is neither, convert it.")
        if self._western and not _NOT_WESTERN.search(line):
            with contextlib.suppress(UnicodeDecodeError):
                return line.decode("cp1252")
        return None


@contextlib.contextmanager
def open_source(path: str, reading: int = READING) -> Iterator[Source]:
    with open_stored(path) as file:
        yield Source(path, file, reading)


def with_line_feeds(chunks: Iterable[bytes], *, lone_returns: bool) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        if held or b"\r" in chunk:
            chunk = held + chunk
            held = b"\r" if chunk.endswith(b"\r") else b""  # Its "\n" may open the next chunk.
            chunk = chunk.removesuffix(held).replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
            if lone_returns:
                chunk = chunk.replace(b"\r", b"\n")
        yield chunk
    if held:
        yield b"\n"


def _is_utf8(head: bytes) -> bool:
    """Whether valid non-ASCII characters outnumber invalid bytes."""
    valid = head.decode(errors="ignore")
    return len(valid) - len(valid.encode("ascii", "ignore")) > len(head) - len(valid.encode())


def _declared_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero halves of its spaces and ASCII, which all fall on one side.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > 2 + len(start) // 50 + 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _as_utf8(plain: Chunks, encoding: str, path: str) -> Iterator[bytes]:
    stream = plain.buffered()
    mark = "\ufeff".encode(encoding)
    if plain.peek(len(mark)) == mark:
        stream.read(len(mark))
    if encoding == "utf-8":
        yield from chunks_of(stream)
        return
    try:
        for text in codecs.iterdecode(chunks_of(stream), encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")  # A lone surrogate then spoils only its own record.
    except UnicodeDecodeError as error:
        raise GapsumError(
            f"{place(path)} is cut off or damaged: it is not valid {encoding.upper()} ({error.reason}). "
            "Copy or export it again."
        ) from error
