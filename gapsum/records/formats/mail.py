"""E-mail: one message in a file, or many in an mbox."""

import email
import email.policy
import itertools
import re
from collections.abc import Iterator, Sequence
from email.message import Message

from gapsum.records.formats.mail_body import codec_of, texts_of
from gapsum.records.formats.mail_history import without_history, without_markers
from gapsum.records.source import HEAD_BYTES, Source
from gapsum.records.subjects import kind_of_message, topic_of
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Mail, Record, Rejected

_MAX_MESSAGE_BYTES = 10 * MAX_RECORD_BYTES  # With its attachments.
_HEADER = re.compile(rb"[A-Za-z][\w.-]*:")
_HEADERS = re.compile(rb"\s*(?:[A-Za-z][\w.-]*:.*\n(?:[ \t].*\n)*)+")
_SENDER = re.compile(rb"(?im)^from:")
# A memo in a text file has From and Subject too, but none of these.
_BY_A_PROGRAM = re.compile(rb"(?im)^(message-id|mime-version|received|return-path|content-type):")
_ENVELOPE = re.compile(rb"From (.* \d?\d:\d\d.* \d{4}\b.*|\S+@\S+|MAILER-DAEMON|-) *\n")
_ESCAPED_ENVELOPE = re.compile(rb">+From ")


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
    subject, author = (_header_text(headers.get(name, ""), message, source) for name in ("subject", "from"))
    first_name = re.split(r"\W", author.rpartition(", ")[2].lstrip('"<'))[0]
    kind = kind_of_message(subject)
    # Forwards have In-Reply-To as well, so it does not count beside an unknown prefix, which may mean "Fwd".
    is_reply = kind == "reply" or (kind is None and "in-reply-to" in headers)
    texts = texts_of(message, source, is_reply)
    if sum(map(len, texts)) > MAX_RECORD_BYTES:
        return Rejected(source.path, line, TOO_LARGE)
    if subject.startswith("VS:") and "Lähettäjä:" in "".join(texts):  # It is "Re" in Finnish, and "Fwd" in Danish.
        is_reply = True
    if is_reply or kind == "forward":
        clean = without_history if is_reply else without_markers
        texts = [clean(text, subject, first_name) for text in texts]
    text = re.sub(r"\n{3,}", "\n\n", "\n\n".join(texts)).strip()
    topic = topic_of(subject)
    topic = "" if topic.lower() == "(no subject)" else topic
    identifier = headers.get("message-id", "").strip(" \t\n<>")
    return Mail({"id": identifier, "text": text, "summary": topic, "subject": topic}, source.path, line)


def _header_text(value: str, message: Message, source: Source) -> str:
    """Decode one header. Parsing all with the newer policy is slow, and raises on some damaged ones."""
    raw = value.encode(errors="surrogateescape")
    value = source.decode(raw) or raw.decode(codec_of(message.get_content_charset("")) or "utf-8", "replace")
    value = re.sub(r"=\?([\w.:-]+)(?=[?*])", lambda word: f"=?{codec_of(word[1]) or word[1]}", value)
    return " ".join(email.policy.default.header_fetch_parse("subject", value).split())
