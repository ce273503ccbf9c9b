"""From the body of a message to what its sender wrote."""

import re
from html.parser import HTMLParser

_WROTE = "(?:wrote|writes|schrieb|a écrit|escribió|escreveu|ha scritto|schreef|skrev|napisał|пишет|писал|写道)"
# "On Monday, Ann wrote:", which a long address may push onto a second line.
_ATTRIBUTION = (
    r"^(?:(?:On|Am|Le|El|Em|Il|Op) (?=.*\d).{,200}(?<![.!?])\n)?"
    rf"(?=.*[:：]\n).{{,200}}(?:{_WROTE}.{{,100}}|@\S+>)\s?[:：]\n+"
)
# ">5%" at the start of a line is a comparison.
_QUOTE = re.compile(rf"(?m)(?:{_ATTRIBUTION}[ \t]*>|^ ?>(?![=\d])).*\n(?:[ \t]*>.*\n)*")
_APPLE_FORWARD = re.compile(r"(?m)^(?:> ?)?(Begin forwarded message:\n+)((?:>.*\n)+)")

_FIELD = r"[ \t]*\*?(?:{})\s?[:：].*\n"
_FROM = _FIELD.format("From|Von|De|Da|Van|От|发件人")
_SENT = _FIELD.format("Sent|Gesendet|Envoyé|Enviado(?: el)?|Enviada em|Inviato|Verzonden|Отправлено|发送时间")
_DATE = _FIELD.format("Date|Datum|Fecha|Data")
_SUBJECT = _FIELD.format("Subject|Betreff|Objet|Asunto|Assunto|Oggetto|Onderwerp|Тема|主题")
_OTHER = _FIELD.format("To|Cc|Bcc|Reply-To|Importance|Attachments|An|À|Para|A|Aan|Кому|收件人")
_HEADERS = re.compile(rf"\n*(?:(?:{_FROM}|{_SENT}|{_DATE}|{_SUBJECT}|{_OTHER})(?:(?:[ \t]+\S.*|.*@.*[;>,])\n)*)*")
_NEARBY = r"(?:.+\n){1,6}?"
# Where an earlier message begins that has no ">" before its lines.
_EARLIER = re.compile(
    r"(?m)^[ \t]*(?:"
    r"(?P<forwarded>-{2,} ?(?i:Forwarded|Weitergeleitete|Message transféré|Mensaje reenviado).*"
    r"|Begin forwarded message:)\n"
    r"|-{2,} ?(?i:Original Message|Ursprüngliche Nachricht|Message d'origine|Mensaje original) ?-{2,}\n"
    rf"|(?:[_-]{{10,}}\n+)?(?={_FROM})(?:(?={_NEARBY}{_SENT})|(?={_NEARBY}{_DATE})(?={_NEARBY}{_SUBJECT}))"
    r"|(?:On|Am|Le|El) (?=.{,60}\d:\d\d)(?=.{,60}(?:\d{4}|\d[/.]\d))"
    rf".{{,200}}\n?.{{,100}}\b{_WROTE}(?: .{{,100}}>)?\s?:\n"
    r")"
)
_HIDDEN = ("style", "script", "title")
_PARAGRAPHS = ("p", "h1", "h2", "h3", "h4", "h5", "h6", "table", "ul", "ol", "pre", "hr", "blockquote")


def own_text(body: str, *, is_forward: bool = False) -> str:
    """Without quoted replies. What is forwarded is the matter of the message, and stays without its headers."""
    rest, kept = "".join(line.rstrip() + "\n" for line in body.split("\n")), []
    rest = _APPLE_FORWARD.sub(lambda quoted: quoted[1] + re.sub("(?m)^> ?", "", quoted[2]), rest)
    rest = _QUOTE.sub("\n", rest) if ">" in rest else rest
    while earlier := _EARLIER.search(rest):
        kept.append(rest[: earlier.start()])
        headers = _HEADERS.match(rest, earlier.end())
        rest = rest[headers.end() :] if headers and (is_forward or earlier["forwarded"]) else ""
        is_forward = False
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join([*kept, rest])).strip()


def unflowed(text: str, *, delete_space: bool) -> str:
    """RFC 3676: a line that ends in a space goes on in the next one of the same depth of quotation."""
    pieces: list[str] = []
    open_depth = None
    for line in text.split("\n"):
        depth = len(line) - len(line.lstrip(">"))
        content = line[depth:].removeprefix(" ")
        if depth != open_depth:
            pieces.append("\n" + "> " * depth)
        open_depth = depth if content.endswith(" ") and content != "-- " else None
        pieces.append(content[:-1] if delete_space and open_depth is not None else content)
    return "".join(pieces)


def html_as_text(html: str) -> str:
    """As a mail program would write it in plain text, with ">" before the lines of a quoted reply."""
    parser = _Lines()
    parser.feed(html.replace("<![", "<!"))  # The parser raises on marked sections that it does not know.
    parser.close()
    return "\n".join(" ".join(line.split()) for line in parser.lines)


class _Lines(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.lines = [""]
        self._quotes: list[bool] = []  # For each open blockquote, whether it holds a reply.
        self._is_hidden = self._is_preformatted = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "blockquote":
            before = next(filter(None, map(str.strip, reversed(self.lines))), "")
            is_marked = any(value == "cite" or "_quote" in (value or "") for _, value in attrs)
            self._quotes.append(is_marked or bool(re.search(rf"{_WROTE}.*:$", before)))
        if tag == "br":
            self.lines.append("")
        self._at(tag, is_start=True)

    def handle_endtag(self, tag: str) -> None:
        if tag == "blockquote" and self._quotes:
            self._quotes.pop()
        self._at(tag, is_start=False)

    def _at(self, tag: str, *, is_start: bool) -> None:
        if tag in _HIDDEN:
            self._is_hidden = is_start
        if tag == "pre":
            self._is_preformatted = is_start
        if tag in ("td", "th"):
            self.lines[-1] += " "
        if tag in (*_PARAGRAPHS, "div", "li", "tr", "dt", "dd") and self.lines[-1].strip():
            self.lines.append("")
        if tag in _PARAGRAPHS:
            self.lines.append("")

    def handle_data(self, data: str) -> None:
        if self._is_hidden:
            return
        for number, piece in enumerate(data.split("\n") if self._is_preformatted else [data]):
            if number:
                self.lines.append("")
            if any(self._quotes) and piece.strip() and not self.lines[-1].strip():
                self.lines[-1] = "> "
            self.lines[-1] += piece
