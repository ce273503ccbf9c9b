"""Makes a copy of a text for sentencex, in which punctuation that would mislead it is replaced.

The copy is as long as the text, so its cuts are the text's. Each pattern begins with one fixed character, which `re`
finds several times faster than one of a set.
"""

import itertools
import re

from gapsum.text.stops.context import NO_END
from gapsum.text.stops.dots import mark_dots
from gapsum.text.stops.quotations import mark_quotation_ends
from gapsum.text.stops.scripts import SCRIPT_CHARACTERS, mark_script_stops

# sentencex 1.0.32 can panic on white space of more than one byte, so it sees a plain character in its place.
_PLAIN_SPACES = dict.fromkeys("\u2028\u2029", "\n") | dict.fromkeys(
    [*"\x85\xa0\u1680\u202f\u205f\u3000", *map(chr, range(0x2000, 0x200B))], " "
)

_UNUSUAL_SPACE = re.compile(f"[{''.join(_PLAIN_SPACES)}]")
_ASCII_BYTES = bytes(range(128))

# Before a number, these words are abbreviations. Elsewhere they may end a sentence.
_BEFORE_NUMBERS = """
alg app appx art bk bull ch chap chaps chs cl col cols cor def defn div ed ep ex exh ext fn lem ln max min nos nr op par
para paras pg pgs pop prob prop pt pts reg res rm sch sec secs sect ser stat ste subsec supp tab tabs tbl tel ver vv
"""
# These may end a sentence only before a word with a capital.
_BEFORE_LOWER_CASE = """
abbr al approx appt assn assoc avg dept dia eds eq eqn eqns eqs esp est excl fig figs govt ibid incl intl misc pp qty
ref refs resp thm var viz vol vols wrt
"""
# With a capital, these stand in the names of journals, laws and supplements.
_IN_NAMES = "Acad Appl Biol Chem Cir Comput Conf Eur Int Lett Natl Phys Proc Sci Soc Supp Suppl Symp Univ"


def _lookbehind_for(words: str) -> str:
    """Return a pattern that matches just after any of these words and a full stop.

    A look-behind must have a fixed width, so there is one for each length of word.
    """
    by_length = itertools.groupby(sorted(words.split(), key=len), len)
    return "(?:" + "|".join(rf"(?<=\b(?:{'|'.join(group)})\.)" for _, group in by_length) + ")"


_NUMBER = r"[\[(§#$€£]?(?:[A-Z]?[.-]?\d|[IVX]{2,}\b|[B-HJ-Z]\b|[AI][,.)])"
# This matches the full stop of an abbreviation that the following text shows not to end a sentence.
_ABBREVIATION_STOP = re.compile(
    rf"""\.(?![\n”"])(?:
        (?![ ][A-Z][a-z])(?<=[a-zA-Z]{{2}}\.)(?<!EST\.)(?:
            (?=[ ]?{_NUMBER})(?i:{_lookbehind_for(_BEFORE_NUMBERS + _BEFORE_LOWER_CASE)})
            | (?=[ ]?[a-z\[(&])(?i:{_lookbehind_for(_BEFORE_LOWER_CASE)})
            | (?<=\bet\.)(?=[ ]?al\b))
        | (?<![a-z ][a-z]{{5}}\.)(?<![ ][a-z]{{4}}\.)(?<![ ][a-z]{{3}}\.)(?:
            (?=[ ](?!(?:The|It|We|I)[ ])){_lookbehind_for(_IN_NAMES)}
            | (?<=-[A-Z]\.)(?=[A-Z]\.))  # "D-N.Y."
    )""",
    re.VERBOSE,
)

_CLOSER_AS_OPENER = re.compile(r"”(?<!\S”)(?=\w)")  # Finnish and Swedish have one mark for both ends of a quotation.
# One straight apostrophe makes sentencex take twice as long over a line. These languages have one in most sentences.
# Italian has too, but sentencex needs it for abbreviations such as "l'avv."
_LANGUAGES_WITH_ELISION = ("ca", "fr")
_SINGLE_QUOTE_OUTSIDE_WORD = re.compile(r"'(?!(?<=[^\W_]')[^\W_])")
# In text that runs from right to left, the two quotation marks may change places.
_MIRRORED_QUOTATION = re.compile(r"”(?<!\S”)(?=\w)([^“”\n]*)“")
_FROWN = re.compile(r":(?<= :)(-?)\(")

# An apostrophe before one of these stands for something left out, as in '80s and 'til.
_ELISION = r"\d\d(?:s|\b)|(?i:em|til|till|tis|twas|cause|cos|bout|round|n)\b"


def _stray_single_quote_pattern(start: str, end: str) -> re.Pattern[str]:
    """Return a pattern for a single quotation mark that opens no quotation.

    Such a mark is an apostrophe, as in "the '80s". Or a full stop follows it, and the next mark after that opens
    another quotation or is an apostrophe, as in "the kids' fair".
    """
    other, apostrophe = rf"{start}{end}\n", rf"(?<=\w){end}(?=\w)"
    beyond_a_stop = rf"(?:[^{other}.]|{apostrophe})*+\.(?:[^{other}]|{apostrophe})*+"
    return re.compile(
        rf"{start}(?:(?<=\d')'|(?<!\w{start})(?=\w)"  # Two apostrophes may stand for inches.
        rf"(?={_ELISION}|{beyond_a_stop}(?:(?<=\s){start}\w|(?<=[sn\d]){end} \w)))"
    )


# sentencex ends no sentence between two marks that it takes for a pair. These patterns match the marks that are in
# none: inches, apostrophes, and quotations that are left open. A match with a group is a true pair, to be passed over.
_STRAY_MARKS = {
    '"': re.compile(r""""(?:(?<![\d½¼¾]")([^"\n]*+)(?:(?<![\s(])"|"(?!\w)|$|(?=\n)))?"""),
    "“": re.compile(r"“(?=\w[^“”„\n]*+(?<=\s)“\w)"),
    "'": _stray_single_quote_pattern("'", "'"),
    "‘": _stray_single_quote_pattern("‘", "’"),
}


def non_ascii_characters(text: str) -> str:
    """Return the text without its ASCII characters. In a Latin script, little is left to search for rare marks."""
    if text.isascii():
        return ""
    return text.encode(errors="replace").translate(None, _ASCII_BYTES).decode()


def normalize_marks(text: str, language: str, non_ascii: str) -> str:
    """Return a text of the same length in which no punctuation misleads sentencex, and all white space is ASCII.

    Each of its line breaks is a line feed. `non_ascii` holds the text's `non_ascii_characters`.
    """
    text = text.replace("\r", "\n")
    for space in set(_UNUSUAL_SPACE.findall(non_ascii)):
        text = text.replace(space, _PLAIN_SPACES[space])
    if language in ("fi", "sv"):
        text = _CLOSER_AS_OPENER.sub("“", text)
    elif language in ("ar", "fa", "ps", "sd", "ug", "ur"):
        text = _MIRRORED_QUOTATION.sub(r"“\1”", text)
    if language != "en":
        text = mark_dots(text, language)
    text = _ABBREVIATION_STOP.sub(NO_END, text)
    text = mark_quotation_ends(text, language)
    if ":" in text and "(" in text:  # The bracket in the emoticon ":(" opens nothing.
        text = _FROWN.sub(r":\1*", text)
    if language in _LANGUAGES_WITH_ELISION and not _SINGLE_QUOTE_OUTSIDE_WORD.search(text):
        text = text.replace("'", "*")
    for mark, pattern in _STRAY_MARKS.items():
        if mark not in text:
            continue
        if mark == "“" and non_ascii.count("“") == non_ascii.count("”"):
            continue
        text = pattern.sub(_replace_stray_mark, text)
    if SCRIPT_CHARACTERS.search(non_ascii):
        text = mark_script_stops(text)
    return text


def _replace_stray_mark(match: re.Match[str]) -> str:
    """Return the replacement for a stray quotation mark. A true pair of marks stays as it is."""
    if match.lastindex:
        return match[0]
    is_opening = match.string[match.end() : match.end() + 1].isalnum()
    return ("*" if is_opening else "”") * len(match[0])
