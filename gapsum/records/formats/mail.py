"""E-mail: one message in a file, or many in an mbox."""

import codecs
import email
import email.policy
import itertools
import re
from collections.abc import Iterator, Sequence
from email.message import Message

from gapsum.records.columns import as_text
from gapsum.records.formats.mail_text import html_as_text, own_text, unflowed
from gapsum.records.source import HEAD_BYTES, Source
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Mail, Record, Rejected

_MAX_MESSAGE_BYTES = 10 * MAX_RECORD_BYTES  # With its attachments.
_HEADER = re.compile(rb"[A-Za-z][\w.-]*:")
_HEADERS = re.compile(rb"\s*(?:[A-Za-z][\w.-]*:.*\n(?:[ \t].*\n)*)+")
_SENDER = re.compile(rb"(?im)^from:")
# A memo in a text file has From and Subject too, but none of these.
_BY_A_PROGRAM = re.compile(rb"(?im)^(message-id|mime-version|received|return-path|content-type):")
_ENVELOPE = re.compile(rb"From (.* \d?\d:\d\d.* \d{4}\b.*|\S+@\S+|MAILER-DAEMON|-) *\n")
_ESCAPED_ENVELOPE = re.compile(rb">+From ")
_FORWARD = "fwd?|wg|tr|rv|enc|doorst|转发|轉寄"
_PREFIXES = re.compile(
    rf"(?i)(?:(?:\[[^\]]*\] ?)*(?:re|aw|sv|antw|odp|res|回复|答复|回覆|{_FORWARD})(?:\[\d+\]|\(\d+\))? ?[:：] ?)+"
)
_FORWARDED = re.compile(rf"(?i)(?:\[[^\]]*\] ?)*(?:{_FORWARD}) ?[:：]")
# Mail programs write the larger character set under the name of the smaller.
_MEANT = {"iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "euc_kr": "cp949", "shift_jis": "cp932"}


def looks_like_mail(head: bytes) -> bool:
    headers = _HEADERS.match(head)
    return _is_mbox(head) or bool(headers and _SENDER.search(headers[0]) and _BY_A_PROGRAM.search(headers[0]))


def _is_mbox(head: bytes) -> bool:
    envelope = _ENVELOPE.match(head := head.lstrip())
    return bool(envelope and _HEADER.match(head, envelope.end()))


def read_mail(source: Source, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    for line, data in _messages(source):
        if data is None:
            yield Rejected(source.path, line, "the message is too large, even for one with attachments; remove it")
        elif data:
            try:
                yield _record(email.message_from_bytes(data), source, line)
            except RecursionError:
                yield Rejected(source.path, line, "the parts of the message are nested too deeply")


def _messages(source: Source) -> Iterator[tuple[int, bytes | None]]:
    """The first line and the bytes of each message. `mailbox` would need a local, uncompressed file."""
    is_mbox = _is_mbox(source.text.peek(HEAD_BYTES))
    first, size, lines = 1, 0, list[bytes]()
    pairs = itertools.pairwise(itertools.chain(source.raw_lines(), [b"", b""]))
    for number, (line, following) in enumerate(pairs, 1):
        if line == b"" or (is_mbox and line and _ENVELOPE.match(line) and _HEADER.match(following or b"")):
            yield first, b"".join(lines).lstrip() if size <= _MAX_MESSAGE_BYTES else None
            first, size, lines = number, 0, []
            continue
        size += _MAX_MESSAGE_BYTES + 1 if line is None else len(line)
        if line and size <= _MAX_MESSAGE_BYTES:
            lines.append(line[1:] if is_mbox and _ESCAPED_ENVELOPE.match(line) else line)


def _record(message: Message, source: Source, line: int) -> Record | Rejected:
    headers = {name.lower(): value for name, value in message.raw_items()}
    # Only the subject goes through the newer policy, which is slow and raises on some damaged headers.
    raw = source.decode(headers.get("subject", "").encode(errors="surrogateescape")) or headers.get("subject", "")
    subject = " ".join(email.policy.default.header_fetch_parse("subject", raw).split())
    text = own_text(_body(message, source), is_forward=bool(_FORWARDED.match(subject)))
    if len(text) > MAX_RECORD_BYTES:
        return Rejected(source.path, line, TOO_LARGE)
    prefixes = _PREFIXES.match(subject)
    topic = subject[prefixes.end() :] if prefixes else subject
    topic = "" if topic.lower() == "(no subject)" else topic
    identifier = headers.get("message-id", "").strip(" \t\n<>")
    return Mail({"id": identifier, "text": text, "summary": topic, "subject": topic}, source.path, line)


def _body(part: Message, source: Source) -> str:
    """The text that a mail program shows; of alternatives, the plain one."""
    kind = part.get_content_type()
    if part.get_content_disposition() == "attachment" or part.get_filename():
        return ""
    if kind.startswith(("multipart/", "message/rfc822")) and part.is_multipart():
        parts = [inner for inner in part.get_payload() if isinstance(inner, Message)]
        if kind == "multipart/alternative":
            parts.sort(key=lambda inner: inner.get_content_type() != "text/plain")
        texts = filter(str.strip, (_body(inner, source) for inner in parts))
        return next(texts, "") if kind in ("multipart/alternative", "multipart/related") else "\n\n".join(texts)
    if kind not in ("text/plain", "text/html"):
        return ""
    text = as_text(_decoded(part, source), "text")
    if kind == "text/html":
        return html_as_text(text)
    if str(part.get_param("format")).lower() == "flowed":
        return unflowed(text, delete_space=str(part.get_param("delsp")).lower() == "yes")
    return text


def _decoded(part: Message, source: Source) -> str:
    if transfer := part["content-transfer-encoding"]:  # With a space after it, base64 would be left as it is.
        part.replace_header("content-transfer-encoding", str(transfer).strip())
    data = part.get_payload(decode=True)
    assert isinstance(data, bytes)
    try:
        if (name := codecs.lookup(part.get_content_charset("ascii")).name) != "ascii":
            return data.decode(_MEANT.get(name, name), "replace").removeprefix("\ufeff")
    except (LookupError, ValueError):  # Such as "unknown-8bit".
        pass
    return source.decode(data) or data.decode(errors="replace")
