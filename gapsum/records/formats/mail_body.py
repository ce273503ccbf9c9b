"""The text of a message's MIME parts, as a mail program shows it."""

import codecs
import email
import itertools
import re
from email.message import Message
from typing import Any

import webencodings
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from gapsum.records.columns import as_text
from gapsum.records.source import Source

_BOUNDARY = re.compile(rb"(?im)^--([\w=.+/:-]+)\ncontent-")
_POINTER = re.compile(r"(?im)^.*\b(?:html|browser)\b.*|https?://\S+")  # A link, or a line that refers to the HTML.


def texts_of(part: Message, source: Source, is_reply: bool = False) -> list[str]:
    """Return the text of each part that has some. Attached messages count, and files only if there is nothing else."""
    kind, transfer = part.get_content_type(), str(part["content-transfer-encoding"] or "").strip().lower()
    if part.is_multipart():
        children = [child for child in part.get_payload() if isinstance(child, Message)]
        if kind == "message/rfc822" and transfer == "base64" and not children[0].keys():  # It is still encoded.
            children[0]["content-transfer-encoding"] = transfer
            children = [email.message_from_bytes(_payload(children[0]))]
        shown = [child for child in children if child.get_content_disposition() != "attachment" or _is_message(child)]
        texts = [texts_of(child, source, is_reply) for child in shown or children]
        return _fullest(texts) if kind == "multipart/alternative" and texts else list(itertools.chain(*texts))
    if transfer:  # With a space after it, base64 would be left as it is.
        part.replace_header("content-transfer-encoding", transfer)
    if not kind.startswith(("text/plain", "text/markdown", "text/html", "multipart/")) and not _is_message(part):
        return []
    data = _payload(part)
    if _is_message(part):
        return texts_of(email.message_from_bytes(data), source)
    # A multipart that comes this far lacks its boundary. It has another, or else it is plain text.
    if kind.startswith("multipart/") and (boundary := _BOUNDARY.search(data)):
        header = b'Content-Type: %s; boundary="%s"\n\n' % (kind.encode(errors="replace"), boundary[1])
        return texts_of(email.message_from_bytes(header + data), source, is_reply)
    codec = codec_of(part.get_content_charset(""))
    text = data.decode(codec, "replace") if codec else source.decode(data) or data.decode(errors="replace")
    text = as_text(text.removeprefix("\ufeff"), "text")
    if kind == "text/html":
        text = _html_as_text(text, is_reply)
    elif str(part.get_param("format")).lower() == "flowed":
        text = _unflowed(text, delete_space=str(part.get_param("delsp")).lower() == "yes")
    return ["".join(line.rstrip() + "\n" for line in text.split("\n"))] if text.strip() else []


def codec_of(label: str) -> str | None:
    """Return Python's codec for a charset label, or None if the label says nothing, as "us-ascii" often does."""
    web = webencodings.lookup(label)
    try:
        # Browsers block some charsets that mail uses, such as ISO-2022-KR, and they take all UTF-16 as little-endian.
        is_web = web and web.name not in ("replacement", "utf-16le") and "ascii" not in label.lower()
        name = codecs.lookup(web.codec_info.name if is_web else label).name
        b"a".decode(name, "replace")  # It raises for a codec that is no charset, such as "hex".
    except (LookupError, ValueError):
        return None
    return {"ascii": None, "gbk": "gb18030"}.get(name, name)


def _payload(part: Message) -> bytes:
    data = part.get_payload(decode=True)
    assert isinstance(data, bytes)
    return data


def _is_message(part: Message) -> bool:
    return part.get_content_maintype() == "message" or part.get_filename("").lower().endswith(".eml")


def _fullest(alternatives: list[list[str]]) -> list[str]:
    """Choose the first alternative, which is the plain one, unless another has clearly more to say."""
    plain, fullest = alternatives[0], max(alternatives[1:], key=_letters, default=[])
    return plain if _letters([_POINTER.sub("", text) for text in plain]) >= 0.9 * _letters(fullest) else fullest


def _letters(texts: list[str]) -> int:
    return len(re.sub(r"\W", "", "".join(texts)))


def _html_as_text(html: str, is_reply: bool) -> str:
    """In a reply, ">" is put before quoted lines, as in plain text."""
    tree: Any = HTMLTree.parse(html)
    for quotation in tree.document.query_selector_all("blockquote:not(blockquote *)") if is_reply else ():
        is_introduced = quotation.prev_element and quotation.prev_element.text.rstrip().endswith((":", "："))
        if is_introduced or quotation.matches("[type=cite], [class*=quote]"):
            marked = tree.create_element("pre")
            marked.text = re.sub("(?m)^", "> ", extract_plain_text(quotation.html, alt_texts=False))
            quotation.parent.replace_child(marked, quotation)
    hidden = ["img", "[hidden]", "[style*='display:none']", "[style*='display: none']"]
    text = extract_plain_text(tree, list_bullets=False, skip_elements=hidden)
    return re.sub(r"[^\S\n]+", " ", text)


def _unflowed(text: str, *, delete_space: bool) -> str:
    """RFC 3676: a line that ends in a space goes on in the next. Quoted lines are left as they are."""
    unstuffed = re.sub("(?m)^ ", "", text)
    return re.sub(r"(?m)^(?!>|-- $)(.*) \n(?!>)", r"\1" if delete_space else r"\1 ", unstuffed)
