"""Joins the lines of hard-wrapped text.

A wrapped line is full: the next word would not have fitted. But the longest line of any list is full too, so a
paragraph counts as wrapped only if enough of its full lines also break off in the middle of a sentence.
"""

import itertools
import re
from collections.abc import Iterator

_MIN_WIDTH, _MAX_WIDTH = 18, 200
# Verse has lines of up to about this width, so narrower text must show more to count as wrapped.
_VERSE_WIDTH = 52
# Lines that were set in proportional type differ in their number of characters.
_SLACK = 0.15

# These are the ends of "e.g.", "U.S.", "et al." and the like. They are equally long, for a look-behind.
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
_END_MARKS, _CLOSERS = ".!?…。！？।؟۔։።။។", "\"')]”’»」』）"
_LINE_ENDINGS = (*_END_MARKS, ":", "：")
_INNER_END = re.compile(rf"[{_END_MARKS}][{re.escape(_CLOSERS)}]*(?: +[^\W\d]|(?<![ -~])\w)")
_ITEM = re.compile(
    r"(?:[-*+–—]|\(?(?:\d{1,3}(?:\.\d+)*|[a-zA-Z]|[ivx]+|[IVX]+)[.)]|\[\d+\](?! [a-z]))\s|[•·▪◦●■‣・]|\d+、"
)
_HEADING_OR_RULE = re.compile(r"#+ |\W*$")
_NAME_AT_END = re.compile(r" [a-z]{4,}\W{0,2} (?:[a-z]+ )*(?:[A-Z]\w+ ){0,2}[A-Z]\w+$")  # Title Case does not match.
_FIELD = re.compile(r"[A-Z][\w-]*:\s")
_WIDE = re.compile("[\u1100-\u115f\u2e80-\ud7a3\uff01-\uff60]+")
_UNSPACED = re.compile("[\u2e80-\u9fff\uff01-\uff60]")
_LETTERS = re.compile(r"\w+(?:-\w+)*")

_NEVER_LAST = "a an the of to for from with by at in on into and or but nor than as between whose its their our your"
_OFTEN_FIRST = "The A An This These It We You He She They There In If When Please"
_COMPOUND_STARTS = "well self non long short high low full half one two three four five first second third so"
_SELDOM_LAST = (",", " be", " been", " is", " are", " was", " were", " will", " has", " have", " had")
_TITLES = ("Mr.", "Mrs.", "Ms.", "Dr.", "Prof.")
NEVER_LAST_WORDS = frozenset([*_NEVER_LAST.split(), *_NEVER_LAST.upper().split(), *_TITLES]) - {"A"}
OFTEN_FIRST_WORDS = frozenset(_OFTEN_FIRST.split())
_COMPOUND_START_WORDS = frozenset(_COMPOUND_STARTS.split())


class _Line:
    """Holds one line, and the facts about it that the rules below use."""

    __slots__ = ("ends_sentence", "first_word", "is_item", "is_text", "margin", "must_continue", "raw", "text", "width")

    def __init__(self, raw: str) -> None:
        stripped = raw.rstrip()
        text = stripped.lstrip(_MARGIN)
        self.raw = raw
        self.text = text
        self.margin = stripped[: len(stripped) - len(text)]
        self.width = len(stripped)
        self.first_word = text.partition(" ")[0]
        if not text.isascii():
            wide_runs = _WIDE.findall(text)
            if wide_runs:  # A Chinese, Japanese or Korean character takes two columns.
                self.width += sum(map(len, wide_runs))
                self.first_word = _UNSPACED.split(self.first_word)[0] or text[0]
        # No sentence ends in a word such as "the", or in a quotation that closes with a comma.
        self.must_continue = text.rpartition(" ")[2] in NEVER_LAST_WORDS or text.endswith((',"', ",”"))
        self.ends_sentence = not self.must_continue and text.rstrip(_CLOSERS).endswith(_LINE_ENDINGS)
        self.is_item = _ITEM.match(text) is not None
        is_row_or_code = "\t" in text or "     " in text or " | " in text or text.endswith(("{", "}", ");"))
        self.is_text = not is_row_or_code and not _HEADING_OR_RULE.match(text)


def join_wrapped_lines(text: str) -> str:
    """Return the text with each wrapped paragraph on one line. All other line breaks stay."""
    if not _MAY_WRAP.search(text) or not any(map(_may_break_off, text.split("\n")[:-1])):
        return text
    pieces = _BETWEEN_PARAGRAPHS.split(text)  # The paragraphs have the even indexes, and the blank lines the odd ones.
    paragraphs = {
        index: _parse_lines(pieces[index]) for index in range(0, len(pieces), 2) if _MAY_WRAP.search(pieces[index])
    }
    widths = {index: _wrapping_width(lines) for index, lines in paragraphs.items()}

    # A short paragraph may not show that it is wrapped, while the others do.
    clear_widths = [width for index, width in widths.items() if width and paragraphs[index][-1].ends_sentence]
    is_common = 3 * len(clear_widths) >= len(widths)
    is_convincing = len(clear_widths) > 2 or max(clear_widths, default=0) >= _VERSE_WIDTH
    document_width = _typical_width(clear_widths) if is_common and is_convincing else 0

    hyphens = _HyphenJudge(text)
    for index, lines in paragraphs.items():
        width = widths[index] if widths[index] else document_width
        if width:
            pieces[index] = "\n".join(_join_run(run, hyphens) for run in _group_lines(lines, width))
    return "".join(pieces)


def _may_break_off(line: str) -> bool:
    """Return whether a line could show that a text is wrapped. This quick test spares most texts the parsing."""
    line = line.rstrip()
    if not line or len(line) > _MAX_WIDTH:
        return False
    return not line.endswith(_LINE_ENDINGS) or line.endswith(_TITLES) or bool(_ABBREVIATED_END.search(line[-4:]))


def _parse_lines(paragraph: str) -> list[_Line]:
    """Return a paragraph's lines. An abbreviation ends no sentence if the line below cannot start one."""
    lines = list(map(_Line, paragraph.split("\n")))
    for line, below in itertools.pairwise(lines):
        if _NO_SENTENCE_START.match(below.text) and not below.is_item and _ABBREVIATED_END.search(line.text[-4:]):
            line.must_continue, line.ends_sentence = True, False
    return lines


def _typical_width(widths: list[int]) -> int:
    """Return the 80th percentile of the widths, since a long address may have made a few lines wider."""
    return sorted(widths)[len(widths) * 4 // 5]


def _breaks_off(line: _Line, below: _Line) -> bool:
    """Return whether the words alone suggest that a sentence continues in the line below."""
    if line.ends_sentence or below.is_item or not line.text or not below.text:
        return False
    if line.must_continue or (line.text[-1] == "-" and line.text[-2:-1].isalpha()):
        return True
    if line.width < _VERSE_WIDTH and line.text[-1] in ",;，；":
        return False
    first_character = below.first_word.lstrip("\"'(“‘")[:1]
    if first_character.isalpha() and not first_character.isupper():
        return first_character.islower() or line.width >= _MIN_WIDTH + 2
    if line.width >= _VERSE_WIDTH and (line.text.endswith(_SELDOM_LAST) or first_character in ("$", "£", "€")):
        return True
    if line.width < _VERSE_WIDTH or below.first_word in OFTEN_FIRST_WORDS:
        return False
    return _has_inner_sentence_end(line) or (below.ends_sentence and _NAME_AT_END.search(line.text) is not None)


def _has_inner_sentence_end(line: _Line) -> bool:
    """Return whether a sentence ends inside the line, and another begins."""
    return _INNER_END.search(line.text, 6) is not None  # The search starts after a list's "1. ".


def _has_words(line: _Line) -> bool:
    """Return whether the line has as many spaces as prose, unlike a path or a few names. Wide text needs none."""
    return line.width > len(line.raw) or 14 * (line.text.count(" ") + 1) > len(line.text)


def _is_full(line: _Line, below: _Line, width: int) -> bool:
    """Return whether the first word below would not have fitted into the line. Wider text is given more slack."""
    if line.width > width:
        return not _is_too_long(line, width)
    if width >= _VERSE_WIDTH:
        slack = _SLACK
    elif width >= 2 * _MIN_WIDTH:
        slack = _SLACK / 2
    else:
        slack = 0
    return line.width + 1 + len(below.first_word) >= width * (1 - slack)


def _is_too_long(line: _Line, width: int) -> bool:
    """Return whether the line is too wide to have been wrapped at `width`. A URL excuses that."""
    return line.width > width * (1 + 2 * _SLACK) and "://" not in line.text


def _wrapping_width(lines: list[_Line]) -> int:
    """Return the width at which a paragraph was wrapped, or 0 if its lines do not show that it was."""
    pairs = list(itertools.pairwise(lines))
    broken_pairs = [(line, below) for line, below in pairs if _breaks_off(line, below)]
    if not broken_pairs:
        return 0
    broken_widths = [line.width for line, _ in broken_pairs]
    width = _typical_width(broken_widths)
    if not _MIN_WIDTH <= width <= _MAX_WIDTH:
        return 0

    # A line is evidence of wrapping if it is full and also breaks off in a sentence. Enough full lines must be so.
    evidence = [line for line, below in broken_pairs if _is_full(line, below, width) and _has_words(line)]
    evidence_width = sum(line.width for line in evidence)
    full_pairs = [(line, below) for line, below in pairs if _is_full(line, below, width)]
    if width >= _VERSE_WIDTH:
        is_enough = 3 * len(evidence) >= sum(not below.is_item for _, below in full_pairs)
    else:
        is_long = evidence_width >= 2 * _MIN_WIDTH or any(line.must_continue for line in evidence)
        is_enough = is_long and 2 * len(evidence) >= sum(not line.ends_sentence for line, _ in full_pairs)
    return width if is_enough and evidence_width >= 0.7 * sum(broken_widths) else 0


def _group_lines(lines: list[_Line], width: int) -> Iterator[list[_Line]]:
    """Yield the lines in runs, each of which was one line before it was wrapped."""
    is_list = sum(line.is_item for line in lines) > 1
    starts = [0]
    for number, (line, below) in enumerate(itertools.pairwise(lines), 1):
        if not _continues_below(line, below, width, is_list, is_first=starts[-1] == number - 1):
            starts.append(number)
    for start, end in itertools.pairwise([*starts, len(lines)]):
        run = lines[start:end]
        if len(run) == 1 or _is_prose(run, width):
            yield run
        else:
            yield from ([line] for line in run)


def _continues_below(line: _Line, below: _Line, width: int, is_list: bool, is_first: bool) -> bool:
    """Return whether the break between two lines comes from wrapping. `is_first` says that `line` begins its run."""
    if _is_too_long(below, width) or line.margin.count(">") != below.margin.count(">"):
        return False
    if below.is_item and (is_list or line.ends_sentence or below.first_word in ("1.", "1)")):
        return False
    if not (line.is_text and below.is_text):
        return False
    if not _is_full(line, below, width):  # Mail that was wrapped twice has a short line after each long one.
        return not is_first and line.text[-1].isalpha() and _breaks_off(line, below)
    if line.ends_sentence:  # Another margin begins a paragraph, or ends a list.
        indent = len(below.margin) - len(line.margin)
        is_more_prose = 2 * below.width > width or below.text.rstrip(_CLOSERS).endswith(tuple(_END_MARKS))
        # A paragraph's first line may be indented, and the lines below a list item's first may be.
        is_usual_indent = is_first and (indent < 0 or line.is_item)
        return is_more_prose and (indent == 0 or is_usual_indent)
    if line.must_continue or below.first_word[:1].islower():
        return True
    is_heading = is_first and line.text.istitle()
    starts_anew = below.first_word in OFTEN_FIRST_WORDS and line.text[-1] != ","
    return not (is_heading or starts_anew or _FIELD.match(below.text))


def _is_prose(run: list[_Line], width: int) -> bool:
    """Return whether a run is wrapped prose. Equally long lines may also be unpunctuated, as in a transcript."""
    first, last = run[0], run[-1]
    if last.ends_sentence and (len(run) > 2 or first.must_continue):
        return True
    if (
        len(run) > 2
        and any(map(_has_inner_sentence_end, run))
        and any(itertools.starmap(_breaks_off, itertools.pairwise(run)))
    ):
        return True
    if not last.ends_sentence:
        is_short = last.width < width * (1 - 3 * _SLACK)
        opens_sentence = first.text[0].isupper() and not first.ends_sentence
        last_line_continues = last.first_word[:1].islower() or (is_short and run[-2].must_continue)
        if not last_line_continues:
            return False
        if first.is_item:
            return True
        return opens_sentence and (is_short or any(line.must_continue for line in run[:-1]))
    # Without capitals, two lines could be a heading and a sentence.
    return first.text.upper() != first.text.lower() or any(mark in first.text for mark in ",，、،。")


class _HyphenJudge:
    """Tells "north-ern" from "well-known" at a line's end, by how the rest of the document writes its words."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._words: set[str] = set()

    def divides_a_word(self, before: str, after: str) -> bool:
        """Return whether a hyphen between these two parts is there only because of the line break."""
        if not (before.isalpha() and after.isalpha() and after.islower()):
            return False
        if not self._words:
            without_divided_words = re.sub(r"(?<!\w)\w+-\s+\w+", " ", self._text.lower())
            self._words = set(_LETTERS.findall(without_divided_words))
        before, known = before.lower(), self._words
        if before + after in known:
            return True
        are_words = min(len(before), len(after)) > 2 and before in known and after in known
        return not (are_words or f"{before}-{after}" in known or before in _COMPOUND_START_WORDS)


def _join_run(run: list[_Line], hyphens: _HyphenJudge) -> str:
    """Join the lines of a run into one, and mend the words that were divided at their ends."""
    if len(run) == 1:
        return run[0].raw
    parts = [run[0].margin]
    for line, below in itertools.pairwise(run):
        text = line.text
        ends_in_hyphen = text[-1] in "-‐\xad" and text[-2:-1].isalnum()
        if ends_in_hyphen and below.first_word not in ("and", "or", "und", "oder"):  # "Pre- and post-war" has a space.
            before = text[:-1].rpartition(" ")[2].lstrip("\"'(“‘")
            after = below.first_word.rstrip(f",;:{_END_MARKS}{_CLOSERS}")
            is_soft_hyphen = text[-1] == "\xad"
            drops_hyphen = is_soft_hyphen or hyphens.divides_a_word(before, after)
            parts.append(text[:-1] if drops_hyphen else text)
        elif not text.isascii() and _UNSPACED.search(text[-1] + below.text[0]):
            parts.append(text)
        else:
            parts.append(text + " ")
    return "".join(parts) + run[-1].raw.lstrip(_MARGIN)
