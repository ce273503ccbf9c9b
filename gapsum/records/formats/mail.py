"""Reads e-mail, one message in a file or many in an mbox, as a mail program shows it.

A message declares its own charsets, so `--encoding` does not apply. Text that declares none is UTF-8.
"""

import email
import email.policy
import itertools
import re
from collections.abc import Iterator, Sequence
from email.message import Message
from typing import Any, Literal

from gapsum.records.columns import as_text
from gapsum.records.formats.mail_history import remove_history, remove_markers
from gapsum.records.input_file import HEAD_BYTES, UTF_8, InputFile, decode_line, find_codec
from gapsum.records.types import MAX_RECORD_BYTES, TOO_LARGE, Mail, Record, Rejected, format_location
from gapsum.runtime.progress import warn
from gapsum.text.ruby import without_ruby

_MAX_MESSAGE_BYTES = 10 * MAX_RECORD_BYTES  # This includes the attachments.
_HEADER_NAME = re.compile(rb"[A-Za-z][\w.-]*:")
_HEADER_BLOCK = re.compile(rb"\s*(?:[A-Za-z][\w.-]*:.*\n(?:[ \t].*\n)*)+")
_FROM_HEADER = re.compile(rb"(?im)^from:")
# A memo in a text file has From and Subject too, but none of these.
_MAIL_PROGRAM_HEADER = re.compile(rb"(?im)^(message-id|mime-version|received|return-path|content-type):")
# In an mbox, this line stands before each message. A line of the body that begins like it is escaped with ">".
_ENVELOPE = re.compile(rb"From (.* \d?\d:\d\d.* \d{4}\b.*|\S+@\S+|MAILER-DAEMON|-) *\n")
_ESCAPED_ENVELOPE = re.compile(rb">+From ")

# Mail programs and gateways put these prefixes and tags before a subject, as in "Re:" and "[EXTERNAL] FW:".
_REPLY = "re|aw|sv|antw|odp|res|r|rif|vá|ynt|bls|απ|отв|ответ|השב|رد|回复|答复|回覆|返信|회신|답장"
_FORWARD = "fwd?|wg|tr|rv|enc|doorst|i|vb|vs|vl|pd|fs|ilt|πρθ|转发|轉寄|転送|전달"
_COLON = r"(?:\[\d+\]|\(\d+\))? ?[:：] ?"
_TAG = r"\[[^\]:]*\]|\([^)]*\)|\{[^}]*\}|\*+[^*]+\*+|\b(?:ext\w*|spam|caution|secure|urgent)\b"
_TAGS = rf"(?:{_TAG}|[^\w\[({{*])*+\[?"
_FIRST_PREFIX = re.compile(rf"(?i){_TAGS}(?:(?P<reply>{_REPLY})|(?P<forward>{_FORWARD})|(?P<unknown>\w+)){_COLON}")
_PREFIXES = re.compile(rf"(?i)(?:{_TAGS}(?:{_REPLY}|{_FORWARD}){_COLON})+")
# This finds the charset in an encoded word of a header, such as "=?iso-8859-1?Q?Gr=FC=DFe?=".
_ENCODED_WORD_CHARSET = re.compile(r"=\?([\w.:-]+)(?=[?*])")

_TEXT_TYPES = ("text/plain", "text/markdown", "text/html", "multipart/")
_TRANSFER_ENCODING = "content-transfer-encoding"
_BOUNDARY = re.compile(rb"(?im)^--([\w=.+/:-]+)\ncontent-")
# This matches a link, or a line that refers the reader to the HTML version.
_POINTER_TO_HTML = re.compile(r"(?im)^.*\b(?:html|browser)\b.*|https?://\S+")
_HIDDEN_ELEMENTS = ["img", "[hidden]", "[style*='display:none']", "[style*='display: none']"]


def looks_like_mail(head: bytes) -> bool:
    """Tell whether these first bytes, with "\\n" as line end, are those of a message or an mbox."""
    if _is_mbox(head):
        return True
    headers = _HEADER_BLOCK.match(head)
    return bool(headers and _FROM_HEADER.search(headers[0]) and _MAIL_PROGRAM_HEADER.search(headers[0]))


def holds_mail(file: InputFile) -> bool:
    """Tell whether an open file holds mail, judging by its content before `--encoding` is applied."""
    import webencodings

    head, _ = webencodings.decode(file.content.peek(HEAD_BYTES), UTF_8)
    return looks_like_mail(head.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").encode())


def _is_mbox(head: bytes) -> bool:
    head = head.lstrip()
    envelope = _ENVELOPE.match(head)
    return bool(envelope and _HEADER_NAME.match(head, envelope.end()))


def read_mail(file: InputFile, wanted: Sequence[str]) -> Iterator[Record | Rejected]:
    """Yield a record for each message, with the columns `id`, `text`, `summary` and `subject`."""
    has_warned = False
    for line, data in _split_messages(file):
        if data is None:
            yield Rejected(file.path, line, "the message is too large, even for one with attachments; remove it")
            continue
        if not data:
            continue
        try:
            record = _message_record(email.message_from_bytes(data), file.path, line)
        except RecursionError:
            record = Rejected(file.path, line, "the parts of the message are nested too deeply")
        if not has_warned and isinstance(record, Record) and "\ufffd" in "".join(record.fields.values()):
            has_warned = True
            warn(
                f"{format_location(file.path, line)}: the message has lost characters (U+FFFD). It may declare a "
                "wrong charset, or none for text that is not UTF-8. Correct its Content-Type; --encoding does not "
                "apply to mail."
            )
        yield record


def _split_messages(file: InputFile) -> Iterator[tuple[int, bytes | None]]:
    """Yield the first line and the bytes of each message, or None for the bytes of one that is too large.

    The `mailbox` module would need a local, uncompressed file.
    """
    is_mbox = _is_mbox(file.head)
    first_line, size = 1, 0
    lines: list[bytes] = []
    # An empty line, which no file has, marks the end. Each line is seen with the one after it.
    pairs = itertools.pairwise(itertools.chain(file.raw_lines(), [b"", b""]))
    for number, (line, following) in enumerate(pairs, 1):
        if line is None:
            size += _MAX_MESSAGE_BYTES + 1
            continue
        begins_message = is_mbox and _ENVELOPE.match(line) and _HEADER_NAME.match(following or b"")
        if begins_message or not line:
            yield first_line, b"".join(lines).lstrip() if size <= _MAX_MESSAGE_BYTES else None
            first_line, size, lines = number, 0, []
            continue
        size += len(line)
        if size <= _MAX_MESSAGE_BYTES:
            lines.append(line[1:] if is_mbox and _ESCAPED_ENVELOPE.match(line) else line)


def _message_record(message: Message, path: str, line: int) -> Record | Rejected:
    """Return the message's record. A reply loses its history, and a forward the headers of the earlier messages."""
    headers = {name.lower(): value for name, value in message.raw_items()}
    subject = _decode_header(headers.get("subject", ""), message)
    sender = _decode_header(headers.get("from", ""), message)
    first_name = re.split(r"\W", sender.rpartition(", ")[2].lstrip('"<'))[0]
    kind = _kind_of_message(subject)
    # Forwards have In-Reply-To as well, so that header does not count beside an unknown prefix, which may mean "Fwd".
    is_reply = kind == "reply" or (kind is None and "in-reply-to" in headers)

    texts = _part_texts(message, is_reply)
    if sum(map(len, texts)) > MAX_RECORD_BYTES:
        return Rejected(path, line, TOO_LARGE)
    if subject.startswith("VS:") and "Lähettäjä:" in "".join(texts):  # "VS" is "Re" in Finnish, and "Fwd" in Danish.
        is_reply = True
    if is_reply:
        texts = [remove_history(text, subject, first_name) for text in texts]
    elif kind == "forward":
        texts = [remove_markers(text, subject, first_name) for text in texts]
    text = re.sub(r"\n{3,}", "\n\n", "\n\n".join(texts)).strip()

    topic = topic_of(subject)
    if topic.lower() == "(no subject)":
        topic = ""
    message_id = headers.get("message-id", "").strip(" \t\n<>")
    return Mail({"id": message_id, "text": text, "summary": topic, "subject": topic}, path, line)


# Headers


def _decode_header(value: str, message: Message) -> str:
    """Return the text of one header. Parsing all with `email.policy.default` is slow, and raises on damaged ones."""
    raw = value.encode(errors="surrogateescape")
    text = decode_line(raw)
    if text is None:  # The standard allows only UTF-8 here, but old programs write the charset of the body.
        declared_codecs = filter(None, map(find_codec, message.get_charsets("")))
        text = raw.decode(next(declared_codecs, UTF_8), "replace")
    text = _ENCODED_WORD_CHARSET.sub(lambda word: f"=?{find_codec(word[1]) or word[1]}", text)
    return " ".join(email.policy.default.header_fetch_parse("subject", text).split())


def _kind_of_message(subject: str) -> Literal["reply", "forward", "unknown"] | None:
    """Return what the subject's first prefix says that the message is, or None if it has no prefix."""
    prefix = _FIRST_PREFIX.match(subject)
    if (prefix and prefix["forward"]) or subject.lower().endswith("(fwd)"):
        return "forward"
    if prefix is None:
        return None
    return "reply" if prefix["reply"] else "unknown"


def topic_of(subject: str) -> str:
    """Return the subject without the prefixes of replies and forwards, and without the tags before those."""
    prefixes = _PREFIXES.match(subject)
    if prefixes is None:
        return subject
    topic = subject[prefixes.end() :]
    is_bracketed = prefixes[0].count("[") > prefixes[0].count("]")  # Thunderbird writes "[Fwd: Plan]".
    return topic.removesuffix("]") if is_bracketed else topic


# The body


def _part_texts(part: Message, is_reply: bool = False) -> list[str]:
    """Return the text of each MIME part at or below `part` that has some."""
    content_type = part.get_content_type()
    transfer_encoding = str(part[_TRANSFER_ENCODING] or "").strip().lower()
    if part.is_multipart():
        return _multipart_texts(part, transfer_encoding, is_reply)
    if transfer_encoding:  # With a space after the name, `email` would leave base64 undecoded.
        part.replace_header(_TRANSFER_ENCODING, transfer_encoding)
    if _is_attached_message(part):
        return _part_texts(email.message_from_bytes(_payload(part)))
    if not content_type.startswith(_TEXT_TYPES):
        return []
    data = _payload(part)
    # A multipart that comes this far lacks the boundary that it declares. It has another, or else it is plain text.
    if content_type.startswith("multipart/") and (boundary := _BOUNDARY.search(data)):
        header = b'Content-Type: %s; boundary="%s"\n\n' % (content_type.encode(errors="replace"), boundary[1])
        return _part_texts(email.message_from_bytes(header + data), is_reply)

    codec = find_codec(part.get_content_charset("")) or UTF_8
    text = as_text(data.decode(codec, "replace").removeprefix("\ufeff"), "text")
    if content_type == "text/html":
        text = _html_to_text(text, is_reply)
    elif str(part.get_param("format")).lower() == "flowed":
        text = _join_flowed_lines(text, delete_space=str(part.get_param("delsp")).lower() == "yes")
    if not text.strip():
        return []
    return ["".join(line.rstrip() + "\n" for line in text.split("\n"))]


def _multipart_texts(part: Message, transfer_encoding: str, is_reply: bool) -> list[str]:
    """Return the texts of a part's children. Attached messages count, and files only if there is nothing else."""
    content_type = part.get_content_type()
    children = [child for child in part.get_payload() if isinstance(child, Message)]
    if content_type == "message/rfc822" and transfer_encoding == "base64" and not children[0].keys():
        # `email` has parsed the attached message without decoding it, and so has found no headers.
        children[0][_TRANSFER_ENCODING] = transfer_encoding
        children = [email.message_from_bytes(_payload(children[0]))]
    shown = [
        child for child in children if child.get_content_disposition() != "attachment" or _is_attached_message(child)
    ]
    texts_by_child = [_part_texts(child, is_reply) for child in shown or children]
    if content_type == "multipart/alternative" and texts_by_child:
        return _choose_alternative(texts_by_child)
    return list(itertools.chain(*texts_by_child))


def _payload(part: Message) -> bytes:
    data = part.get_payload(decode=True)
    assert isinstance(data, bytes)
    return data


def _is_attached_message(part: Message) -> bool:
    return part.get_content_maintype() == "message" or part.get_filename("").lower().endswith(".eml")


def _choose_alternative(alternatives: list[list[str]]) -> list[str]:
    """Choose the first alternative, which is the plain one, unless another has clearly more to say."""
    plain = alternatives[0]
    longest_other = max(alternatives[1:], key=_count_letters, default=[])
    plain_letters = _count_letters([_POINTER_TO_HTML.sub("", text) for text in plain])
    return plain if plain_letters >= 0.9 * _count_letters(longest_other) else longest_other


def _count_letters(texts: list[str]) -> int:
    return len(re.sub(r"\W", "", "".join(texts)))


def _html_to_text(html: str, is_reply: bool) -> str:
    """Return the visible text of an HTML body. In a reply, quoted lines get ">" before them, as in plain text."""
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    tree: Any = HTMLTree.parse(without_ruby(html))
    if is_reply:
        for quotation in tree.document.query_selector_all("blockquote:not(blockquote *)"):
            is_introduced = quotation.prev_element and quotation.prev_element.text.rstrip().endswith((":", "："))
            if is_introduced or quotation.matches("[type=cite], [class*=quote]"):
                quoted_lines = tree.create_element("pre")
                quoted_lines.text = re.sub("(?m)^", "> ", extract_plain_text(quotation.html, alt_texts=False))
                quotation.parent.replace_child(quoted_lines, quotation)
    text = extract_plain_text(tree, list_bullets=False, skip_elements=_HIDDEN_ELEMENTS)
    return re.sub(r"[^\S\n]+", " ", text)


def _join_flowed_lines(text: str, *, delete_space: bool) -> str:
    """Join each line that ends in a space with the next, as RFC 3676 says. Quoted lines are left as they are."""
    unstuffed = re.sub("(?m)^ ", "", text)
    return re.sub(r"(?m)^(?!>|-- $)(.*) \n(?!>)", r"\1" if delete_space else r"\1 ", unstuffed)
