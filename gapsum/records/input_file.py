"""Turns a file's bytes into lines of text, and declares `--encoding`.

Text is UTF-8, or what `--encoding` names, and a byte-order mark overrules both. Nothing is guessed: code pages such as
Windows-1250 and Windows-1252 cannot be told apart, and a wrong guess would go unnoticed.

The readers of the formats all get UTF-8 bytes, which they validate record by record. So a UTF-8 file needs no extra
pass, and a bad byte costs only its record.

The libraries for other encodings and for mail are imported where they are used, so that training on shards runs on a
GPU machine that lacks them.
"""

import codecs
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from gapsum.commands.settings import setting
from gapsum.io import storage
from gapsum.io.folder import FILE_JOB_RECORD, file_job_folder
from gapsum.io.remote.services import is_http
from gapsum.records.compression import Chunks, decompress, is_pipe, open_stored, pipe_chunks, read_chunks
from gapsum.records.types import MAX_RECORD_BYTES, Rejected, Undecodable, format_location
from gapsum.runtime.errors import GapsumError

UTF_8 = "utf-8"
# A file's format and layout are judged by this many bytes.
HEAD_BYTES = 1 << 16
# This matches the path of a file that `gapsum corpus` has written.
CORPUS_PART = re.compile(r"(?!https?:).*/part-\d+-\d+\.jsonl\.gz")

_LONG_LINE = "the line is over 10 MB; break it into shorter ones, for example with `fold -s -w 100000`"
_CONTROL_BYTES = bytes([*range(9), *range(14, 26), *range(28, 32)])
# These formats are refused by their first bytes, with what they are and the remedy.
_BINARY_FORMATS = {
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
# These are refused after decoding, since they may have a byte-order mark.
_MARKUP_FORMATS = {
    rb"\s*\{\\rtf": "an RTF document. Save it as plain text",
    rb"%!PS": "a PostScript file. Extract its text first",
    rb"(?is)\s*(?><!--.*?-->\s*)*<(!doctype |\?xml\s|(html|head|body|meta|rss)[\s>])": (
        "HTML or XML. Extract its text, or check the download"
    ),
}

# This error handler puts a lone surrogate in the place of bytes that do not decode. No valid UTF-8 holds one, so the
# stream goes on, and the record with those bytes is rejected when it is parsed.
_MARK_BAD_BYTES = "gapsum.mark_bad_bytes"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


# The names of encodings


def encoding_setting(*, may_change: bool = False) -> Any:
    """Declare `--encoding` in a command's settings.

    `may_change` is for work that compares the decoded rows themselves when it is continued.
    """
    return setting(
        "the encoding of CSV, TSV, JSON and text files without a byte-order mark, such as windows-1250 or shift_jis",
        UTF_8,
        metavar="NAME",
        convert=_canonical_encoding,
        may_change=may_change,
    )


def _canonical_encoding(name: Any) -> Any:
    """Return one name for all spellings of an encoding, so that stored settings and cache keys compare equal."""
    if name == UTF_8 or not isinstance(name, str):  # `Settings` refuses a value of the wrong type.
        return name
    codec = find_codec(name)
    if codec is None:
        raise GapsumError(
            f"--encoding {name!r} is not a known encoding. Give a name such as utf-8, windows-1252, windows-1250, "
            "latin2, shift_jis, gbk, mac_roman or utf-16-le."
        )
    return codec


def find_codec(name: str) -> str | None:
    """Return Python's codec for the name of an encoding, or None if there is none.

    A name means what it means to a browser: the superset that programs really write under that name. For example,
    latin-1 is Windows-1252, and shift_jis is cp932. ASCII is read as UTF-8.
    """
    import webencodings

    try:
        web = webencodings.lookup(name) or webencodings.lookup(codecs.lookup(name).name)
        # Browsers block some encodings that mail uses, such as ISO-2022-KR, and take all UTF-16 as little-endian.
        follows_web = web and web.name not in ("replacement", "utf-16le") and "ascii" not in name.lower()
        codec = codecs.lookup(web.codec_info.name if follows_web else name).name
        b"a".decode(codec, "replace")  # This raises for a codec that is no text encoding, such as "hex".
    except (LookupError, ValueError):
        return None
    return {"ascii": UTF_8, "utf-8-sig": UTF_8, "gbk": "gb18030"}.get(codec, codec)


# An open file


class InputFile:
    """An open file offers its bytes at three stages: `stored`, `content` and `text`. Only one may be read through."""

    def __init__(self, path: str, stream: IO[bytes], encoding: str) -> None:
        self.path = path
        self.stream = stream
        self.encoding = encoding
        self.is_pipe = is_pipe(path)
        self.stored = Chunks(pipe_chunks(stream) if self.is_pipe else read_chunks(stream))
        # The encoding that a byte-order mark has put in the place of `encoding`.
        self._marked_encoding: str | None = None

    @functools.cached_property
    def content(self) -> Chunks:
        """The content is the decompressed bytes, in the file's own encoding."""
        content = decompress(self.stored, self.path)
        self._refuse_formats(_BINARY_FORMATS, content.peek(4096))
        return content

    @functools.cached_property
    def text(self) -> Chunks:
        """The text is the content in UTF-8 (not yet validated), without a byte-order mark, with "\\n" as line end."""
        text = self._to_utf8(self.content)
        head = text.peek(HEAD_BYTES)
        self._refuse_formats(_MARKUP_FORMATS, head)
        self._require_text(head)
        # Among "\n" line ends a lone "\r" is left alone, or line-parallel files would fall out of step.
        ends_lines_with_returns = b"\n" not in head.rstrip() and b"\r" in head.rstrip()
        return Chunks(normalize_line_ends(text, lone_returns=ends_lines_with_returns))

    @functools.cached_property
    def head(self) -> bytes:
        """The head is the first HEAD_BYTES of the text."""
        return self.text.peek(HEAD_BYTES)

    def read_without_peeking(self) -> None:
        """Make `text` follow a pipe as its bytes arrive. Looking for compression and line ends would wait for more."""
        self.text = self._to_utf8(self.stored)

    def raw_lines(self) -> Iterator[bytes | None]:
        """Yield each line of the text with its end, or None for a line over the limit, which is skipped in pieces."""
        readline = self.text.buffered().readline
        while line := readline(MAX_RECORD_BYTES + 1):
            if len(line) <= MAX_RECORD_BYTES or line.endswith(b"\n"):
                yield line
                continue
            while line and not line.endswith(b"\n"):
                line = readline(HEAD_BYTES)
            yield None

    def lines(self) -> Iterator[str | Rejected]:
        """Yield every line, blank ones too, without its end; or the reason why it cannot be read."""
        for number, line in enumerate(self.raw_lines(), 1):
            if line is None:
                yield Rejected(self.path, number, _LONG_LINE)
            elif (text := decode_line(line)) is None:
                yield self.undecodable(number)
            else:
                yield text.removesuffix("\n")

    def undecodable(self, line: int, bad_line: int | None = None) -> Undecodable:
        """Return the rejection of the record that begins at `line`, and has bad bytes there or in a later line."""
        subject = "the text" if bad_line in (None, line) else f"the text in line {bad_line}"
        if self._marked_encoding:
            reason = (
                f"{subject} is not valid {self._marked_encoding.upper()}, which the file's byte-order mark declares "
                "whatever --encoding says; the file is cut off or damaged, so copy or export it again"
            )
        elif self.encoding == UTF_8:
            reason = (
                f"{subject} is not valid UTF-8; name the file's encoding with --encoding, or save the file as UTF-8"
            )
        else:
            reason = (
                f"{subject} is not valid {self.encoding.upper()}; "
                "correct --encoding, or leave it out for UTF-8, which is what gapsum itself writes"
            )
        return Undecodable(self.path, line, reason)

    def _to_utf8(self, content: Chunks) -> Chunks:
        if self.encoding == UTF_8:
            content.skip_prefix(codecs.BOM_UTF8)
            if content.peek(1).isascii():  # No other byte-order mark follows, so there is nothing to convert.
                return content
        return Chunks(text.encode(errors="surrogatepass") for text in self._decode(content))

    def _decode(self, content: Chunks) -> Iterator[str]:
        import webencodings

        named = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
        try:
            if self.encoding.startswith("utf-32"):  # webencodings would take its byte-order mark for UTF-16's.
                yield from codecs.iterdecode(content, self.encoding, _MARK_BAD_BYTES)
                return
            text, used = webencodings.iter_decode(content, named, _MARK_BAD_BYTES)
            self._marked_encoding = None if used is named else used.name
            yield from text
        except UnicodeError as error:  # Python's utf-16 and utf-32 do not guess a missing byte order.
            raise GapsumError(
                f"{format_location(self.path, 1)}: the text cannot be read with --encoding {self.encoding} ({error}). "
                "For UTF-16 without a byte-order mark, give --encoding utf-16-le or utf-16-be."
            ) from error

    def _refuse_formats(self, formats: dict[bytes, str], head: bytes) -> None:
        for pattern, description in formats.items():
            if re.match(pattern, head):
                raise GapsumError(f"{format_location(self.path)} is {description}.")

    def _require_text(self, head: bytes) -> None:
        """Raise if over a twentieth of the bytes are control bytes, as in binary data and in undeclared UTF-16."""
        control_bytes = len(head) - len(head.translate(None, _CONTROL_BYTES))
        if control_bytes > 4 + len(head) // 20:
            first = next(position for position, byte in enumerate(head) if byte in _CONTROL_BYTES)
            line = head.count(b"\n", 0, first) + 1
            raise GapsumError(
                f"{format_location(self.path, line)}: this is not text, since it is full of NUL or other control "
                "bytes. For UTF-16 without a byte-order mark, or UTF-32, give --encoding utf-16-le, utf-16-be or "
                "utf-32. The formats are JSON Lines, JSON, Parquet, CSV, TSV, xlsx, mail and plain text."
            )


@contextlib.contextmanager
def open_input(path: str, encoding: str = UTF_8) -> Iterator[InputFile]:
    """Open a local file, a URL or standard input. A file that gapsum has written is UTF-8 whatever `encoding` is."""
    if encoding != UTF_8 and _is_gapsum_output(path):
        encoding = UTF_8
    with open_stored(path) as stream:
        yield InputFile(path, stream, encoding)


def _is_gapsum_output(path: str) -> bool:
    """Tell whether the file is part of a corpus, a run's predictions, or the `--out` of `summarize`."""
    if is_http(path) or not path.lower().endswith((".jsonl", ".jsonl.gz")):
        return False
    path = storage.absolute(path)
    if CORPUS_PART.fullmatch(path) or path.endswith("/eval/test/predictions.jsonl"):
        return True
    return storage.exists(storage.join(file_job_folder(path), FILE_JOB_RECORD))


def decode_line(line: bytes) -> str | None:
    """Return a line of `InputFile.text` as a string, or None if it has bytes that did not decode."""
    try:
        return line.decode().removeprefix("\ufeff")  # Joined files have byte-order marks in the middle.
    except UnicodeDecodeError:
        return None


def normalize_line_ends(chunks: Iterable[bytes], *, lone_returns: bool) -> Iterator[bytes]:
    """Yield the chunks with "\\r\\n" turned into "\\n". With `lone_returns`, a "\\r" by itself ends a line too."""
    held_back = b""
    for chunk in chunks:
        if held_back or b"\r" in chunk:
            chunk = held_back + chunk
            held_back = b"\r" if chunk.endswith(b"\r") else b""  # Its "\n" may open the next chunk.
            chunk = chunk.removesuffix(held_back).replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
            if lone_returns:
                chunk = chunk.replace(b"\r", b"\n")
        yield chunk
    if held_back:
        yield b"\n"
