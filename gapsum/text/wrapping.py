"""Joins the lines of hard-wrapped text.

A wrapped line is full: the next word would not have fitted. But the longest line of any list is full too, so a
paragraph counts as wrapped only if enough of its full lines also break off in the middle of a sentence.
"""

import itertools
import re
from collections.abc import Iterator

_NARROWEST, _WIDEST = 18, 200
# Verse has lines of up to about this width, so narrower text must show more to count as wrapped.
_VERSE_WIDTH = 52
# Lines that were set in proportional type differ in their number of characters.
_SLACK = 0.15

# The ends of "e.g.", "U.S.", "et al." and the like. They are equally long, for a look-behind.
_ABBREVIATED = r"(?:\w\.\w| al| Eq|Fig| vs| cf| No| pp|Sec|etc)\."
_ABBREVIATED_END = re.compile(_ABBREVIATED + "$")
_NO_SENTENCE_START = re.compile(r"[a-z\d\[(]")
# Most text has no line that is long enough, lacks a last mark, and has another straight below it.
_MAY_WRAP = re.compile(
    r"""\n(?:(?<![.!?"”\n]\n)(?<![.!?"”\n][ \r]\n)|(?<=,["”]\n)|(?<=[MD]r\.\n)"""
    rf"""|(?<={_ABBREVIATED}\n))"""
    r"""(?:(?=[ \t]*\S)(?<=.{30}\n)|(?=[ \t>]*[^\W\dA-Z])(?<=.{12}\n))"""
)
_BETWEEN_PARAGRAPHS = re.compile(r"(\n(?:[ \t\r>]*\n)+)")
_MARGIN = " \t>"  # Mail quotes with ">".
_MARKS, _CLOSERS = ".!?…。！？।؟۔։።။។", "\"')]”’»」』）"
_ENDS = (*_MARKS, ":", "：")
_INNER_END = re.compile(rf"[{_MARKS}][{re.escape(_CLOSERS)}]*(?: +[^\W\d]|(?<![ -~])\w)")
_ITEM = re.compile(
    r"(?:[-*+–—]|\(?(?:\d{1,3}(?:\.\d+)*|[a-zA-Z]|[ivx]+|[IVX]+)[.)]|\[\d+\](?! [a-z]))\s|[•·▪◦●■‣・]|\d+、"
)
_HEADING_OR_RULE = re.compile(r"#+ |\W*$")
_NAME_AT_END = re.compile(r" [a-z]{4,}\W{0,2} (?:[a-z]+ )*(?:[A-Z]\w+ ){0,2}[A-Z]\w+$")  # Not in Title Case.
_FIELD = re.compile(r"[A-Z][\w-]*:\s")
_WIDE = re.compile("[\u1100-\u115f\u2e80-\ud7a3\uff01-\uff60]+")
_UNSPACED = re.compile("[\u2e80-\u9fff\uff01-\uff60]")
_LETTERS = re.compile(r"\w+(?:-\w+)*")

_NEVER_LAST = "a an the of to for from with by at in on into and or but nor than as between whose its their our your"
_OFTEN_FIRST = "The A An This These It We You He She They There In If When Please"
_COMPOUND_STARTS = "well self non long short high low full half one two three four five first second third so"
_SELDOM_LAST = (",", " be", " been", " is", " are", " was", " were", " will", " has", " have", " had")
_TITLES = ("Mr.", "Mrs.", "Ms.", "Dr.", "Prof.")
_NEVER_LAST_WORDS = frozenset([*_NEVER_LAST.split(), *_NEVER_LAST.upper().split(), *_TITLES]) - {"A"}
_OFTEN_FIRST_WORDS = frozenset(_OFTEN_FIRST.split())
_COMPOUND_START_WORDS = frozenset(_COMPOUND_STARTS.split())


class _Line:
    __slots__ = ("dangles", "first_word", "is_ended", "is_item", "is_text", "margin", "text", "whole", "width")

    def __init__(self, whole: str) -> None:
        kept = whole.rstrip()
        self.whole, self.width = whole, len(kept)
        self.text = text = kept.lstrip(_MARGIN)
        self.margin, self.first_word = kept[: len(kept) - len(text)], text.partition(" ")[0]
        if not text.isascii() and (wide := _WIDE.findall(text)):
            self.width += sum(map(len, wide))
            self.first_word = _UNSPACED.split(self.first_word)[0] or text[0]
        self.dangles = text.rpartition(" ")[2] in _NEVER_LAST_WORDS or text.endswith((',"', ",”"))
        self.is_ended = not self.dangles and text.rstrip(_CLOSERS).endswith(_ENDS)
        self.is_item = _ITEM.match(text) is not None
        is_row_or_code = "\t" in text or "     " in text or " | " in text or text.endswith(("{", "}", ");"))
        self.is_text = not is_row_or_code and not _HEADING_OR_RULE.match(text)


def join_wrapped_lines(text: str) -> str:
    """`text` with each wrapped paragraph on one line. All other line breaks stay."""
    if not _MAY_WRAP.search(text):
        return text
    pieces = _BETWEEN_PARAGRAPHS.split(text)
    paragraphs = {
        place: _lines_of(piece) for place, piece in enumerate(pieces) if place % 2 == 0 and _MAY_WRAP.search(piece)
    }
    widths = {place: _wrapping_width(lines) for place, lines in paragraphs.items()}
    # A short paragraph may not show that it is wrapped, while the others do.
    shown = [width for place, width in widths.items() if width and paragraphs[place][-1].is_ended]
    is_usual = 3 * len(shown) >= len(widths) and (len(shown) > 2 or max(shown, default=0) >= _VERSE_WIDTH)
    usual, hyphens = _upper(shown) if is_usual else 0, _Hyphens(text)
    for place, lines in paragraphs.items():
        if width := widths[place] or usual:
            pieces[place] = "\n".join(_joined(run, hyphens) for run in _runs(lines, width))
    return "".join(pieces)


def _lines_of(paragraph: str) -> list[_Line]:
    lines = list(map(_Line, paragraph.split("\n")))
    for line, below in itertools.pairwise(lines):
        if _NO_SENTENCE_START.match(below.text) and not below.is_item and _ABBREVIATED_END.search(line.text[-4:]):
            line.dangles, line.is_ended = True, False
    return lines


def _upper(widths: list[int]) -> int:
    """The greatest but for a few, which a long address may have made."""
    return sorted(widths)[len(widths) * 4 // 5]


def _breaks_off(line: _Line, below: _Line) -> bool:
    """Whether the words alone suggest that a sentence goes on in the line below."""
    if line.is_ended or below.is_item or not line.text or not below.text:
        return False
    if line.dangles or (line.text[-1] == "-" and line.text[-2:-1].isalpha()):
        return True
    if line.width < _VERSE_WIDTH and line.text[-1] in ",;，；":
        return False
    start = below.first_word.lstrip("\"'(“‘")[:1]
    if start.isalpha() and not start.isupper():
        return start.islower() or line.width >= _NARROWEST + 2
    if line.width >= _VERSE_WIDTH and (line.text.endswith(_SELDOM_LAST) or start in ("$", "£", "€")):
        return True
    if line.width < _VERSE_WIDTH or below.first_word in _OFTEN_FIRST_WORDS:
        return False
    return _has_inner_end(line) or (below.is_ended and _NAME_AT_END.search(line.text) is not None)


def _has_inner_end(line: _Line) -> bool:
    return _INNER_END.search(line.text, 6) is not None  # Not a list's "1. ".


def _has_words(line: _Line) -> bool:
    """Unlike a path or a few names. Wide characters need no spaces."""
    return line.width > len(line.whole) or 14 * (line.text.count(" ") + 1) > len(line.text)


def _is_full(line: _Line, below: _Line, width: int) -> bool:
    slack = _SLACK if width >= _VERSE_WIDTH else _SLACK / 2 if width >= 2 * _NARROWEST else 0
    if line.width > width:
        return not _is_too_long(line, width)
    return line.width + 1 + len(below.first_word) >= width * (1 - slack)


def _is_too_long(line: _Line, width: int) -> bool:
    return line.width > width * (1 + 2 * _SLACK) and "://" not in line.text


def _wrapping_width(lines: list[_Line]) -> int:
    """0 if these lines do not show that they are wrapped."""
    pairs = list(itertools.pairwise(lines))
    if not (broken := [pair for pair in pairs if _breaks_off(*pair)]):
        return 0
    widths = [line.width for line, _ in broken]
    width = _upper(widths)
    if not _NARROWEST <= width <= _WIDEST:
        return 0
    telling = [line for line, below in broken if _is_full(line, below, width) and _has_words(line)]
    filled, full = sum(line.width for line in telling), [pair for pair in pairs if _is_full(*pair, width)]
    if width >= _VERSE_WIDTH:
        is_enough = 3 * len(telling) >= sum(not below.is_item for _, below in full)
    else:
        is_long = filled >= 2 * _NARROWEST or any(line.dangles for line in telling)
        is_enough = is_long and 2 * len(telling) >= sum(not line.is_ended for line, _ in full)
    return width if is_enough and filled >= 0.7 * sum(widths) else 0


def _runs(lines: list[_Line], width: int) -> Iterator[list[_Line]]:
    """The lines, in runs that were one line before they were wrapped."""
    is_list = sum(line.is_item for line in lines) > 1
    starts = [0]
    for number, (line, below) in enumerate(itertools.pairwise(lines), 1):
        if not _goes_on(line, below, width, is_list, is_first=starts[-1] == number - 1):
            starts.append(number)
    for start, end in itertools.pairwise([*starts, len(lines)]):
        run = lines[start:end]
        yield from [run] if len(run) == 1 or _is_prose(run, width) else ([line] for line in run)


def _goes_on(line: _Line, below: _Line, width: int, is_list: bool, is_first: bool) -> bool:
    if _is_too_long(below, width) or line.margin.count(">") != below.margin.count(">"):
        return False
    if below.is_item and (is_list or line.is_ended or below.first_word in ("1.", "1)")):
        return False
    if not (line.is_text and below.is_text):
        return False
    if not _is_full(line, below, width):  # Mail that was wrapped twice has a short line after each long one.
        return not is_first and line.text[-1].isalpha() and _breaks_off(line, below)
    if line.is_ended:  # Another margin begins a paragraph, or ends a list.
        indent = len(below.margin) - len(line.margin)
        is_more_prose = 2 * below.width > width or below.text.rstrip(_CLOSERS).endswith(tuple(_MARKS))
        return is_more_prose and (not indent or (is_first and (indent < 0 or line.is_item)))
    if line.dangles or below.first_word[:1].islower():
        return True
    is_heading = is_first and line.text.istitle()
    starts_anew = below.first_word in _OFTEN_FIRST_WORDS and line.text[-1] != ","
    return not (is_heading or starts_anew or _FIELD.match(below.text))


def _is_prose(run: list[_Line], width: int) -> bool:
    """Lines of one length may also be sentences without marks, as in a transcript."""
    first, last = run[0], run[-1]
    if last.is_ended and (len(run) > 2 or first.dangles):
        return True
    if len(run) > 2 and any(map(_has_inner_end, run)) and any(itertools.starmap(_breaks_off, itertools.pairwise(run))):
        return True
    if not last.is_ended:
        is_short = last.width < width * (1 - 3 * _SLACK)
        opens = first.text[0].isupper() and not first.is_ended
        goes_on = last.first_word[:1].islower() or (is_short and run[-2].dangles)
        return goes_on and (first.is_item or (opens and (is_short or any(line.dangles for line in run[:-1]))))
    # Without capitals, two lines could be a heading and a sentence.
    return first.text.upper() != first.text.lower() or any(mark in first.text for mark in ",，、،。")


class _Hyphens:
    """Tells "north-ern" from "well-known" at a line's end, by how the rest of the document writes its words."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._words: set[str] = set()

    def divides_a_word(self, before: str, after: str) -> bool:
        if not (before.isalpha() and after.isalpha() and after.islower()):
            return False
        self._words = self._words or set(_LETTERS.findall(re.sub(r"(?<!\w)\w+-\s+\w+", " ", self._text.lower())))
        before, known = before.lower(), self._words
        if before + after in known:
            return True
        are_words = min(len(before), len(after)) > 2 and before in known and after in known
        return not (are_words or f"{before}-{after}" in known or before in _COMPOUND_START_WORDS)


def _joined(run: list[_Line], hyphens: _Hyphens) -> str:
    if len(run) == 1:
        return run[0].whole
    parts = [run[0].margin]
    for line, below in itertools.pairwise(run):
        text = line.text
        if text[-1] in "-‐\xad" and text[-2:-1].isalnum() and below.first_word not in ("and", "or", "und", "oder"):
            before, after = (
                text[:-1].rpartition(" ")[2].lstrip("\"'(“‘"),
                below.first_word.rstrip(f",;:{_MARKS}{_CLOSERS}"),
            )
            parts.append(text[:-1] if text[-1] == "\xad" or hyphens.divides_a_word(before, after) else text)
        elif not text.isascii() and _UNSPACED.search(text[-1] + below.text[0]):
            parts.append(text)
        else:
            parts.append(text + " ")
    return "".join(parts) + run[-1].whole.lstrip(_MARGIN)
