"""Shows sentencex a copy of a text in which the marks mean what it takes them to mean.

The copy is as long as the text, so its cuts are the text's. Each pattern begins with one fixed character, which `re`
finds several times faster than one of a set.
"""

import itertools
import re

# These are no abbreviations, or may end a sentence, unless a number follows.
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


def _after_any_of(words: str) -> str:
    """A look-behind has one width."""
    by_length = itertools.groupby(sorted(words.split(), key=len), len)
    return "(?:" + "|".join(rf"(?<=\b(?:{'|'.join(group)})\.)" for _, group in by_length) + ")"


_NUMBER = r"[\[(§#$€£]?(?:[A-Z]?[.-]?\d|[IVX]{2,}\b|[B-HJ-Z]\b|[AI][,.)])"
_ABBREVIATION_STOP = re.compile(
    rf"""\.(?![\n”"])(?:
        (?![ ][A-Z][a-z])(?<=[a-zA-Z]{{2}}\.)(?<!EST\.)(?:
            (?=[ ]?{_NUMBER})(?i:{_after_any_of(_BEFORE_NUMBERS + _BEFORE_LOWER_CASE)})
            | (?=[ ]?[a-z\[(&])(?i:{_after_any_of(_BEFORE_LOWER_CASE)})
            | (?<=\bet\.)(?=[ ]?al\b))
        | (?<![a-z ][a-z]{{5}}\.)(?<![ ][a-z]{{4}}\.)(?<![ ][a-z]{{3}}\.)(?:
            (?=[ ](?!(?:The|It|We|I)[ ])){_after_any_of(_IN_NAMES)}
            | (?<=-[A-Z]\.)(?=[A-Z]\.))  # "D-N.Y."
    )""",
    re.VERBOSE,
)

_FROWN = re.compile(r":(?<= :)(-?)\(")

_ELISION = r"\d\d(?:s|\b)|(?i:em|til|till|tis|twas|cause|cos|bout|round|n)\b"


def _stray_single(start: str, end: str) -> re.Pattern[str]:
    """As in "the '80s"; or after a full stop the next mark opens another quotation, or is that of "the kids' fair"."""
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
    "'": _stray_single("'", "'"),
    "‘": _stray_single("‘", "’"),
}

# Thai ends a sentence with a space, and so does some Lao. The full stops of Thai are those of abbreviations.
_THAI, _LAO = "\u0e01-\u0e3a\u0e40-\u0e4e", "\u0e81-\u0ece"
_THAI_STOP = re.compile(rf"\.(?<=[{_THAI}]\.)(?!(?<=[{_THAI}]{{12}}\.)\s)")
# The spaces around the sign for a repeated word end nothing.
_SPACE_IN_SCRIPT = re.compile(rf"(?<=[{_THAI}{_LAO}”)])[ \u200b]* (?=[{_THAI}{_LAO}])(?![ๆໆ])(?<![ๆໆ] )")
_LAO_STOP = re.compile(rf"[{_LAO}]\.(?:\s|$)")
_LEAST_PHRASE = 10  # Shorter ones are mostly names and the items of a list.
# "And", "or", "which", "that", "such as" and the like.
_LINKS = ("และ", "หรือ", "ซึ่ง", "เช่น", "ได้แก่", "คือ", "ແລະ", "ຫຼື", "ເຊິ່ງ", "ເຊັ່ນ")
_NEVER_FIRST, _NEVER_LAST = (*_LINKS, "เพื่อให้", "โดยเฉพาะ", "รวมถึง", "รวมทั้ง"), (*_LINKS, "ว่า", "ວ່າ")
# sentencex does not know Khmer's full stops, and takes Myanmar's comma and its "of" for ones.
_OTHER_MARKS = (("។ល។", "___"), ("។", "。"), ("៕", "。"), ("၊", ","), ("၏", "_"))
# A line in one of these scripts has one of these, which are found far sooner than a range.
_TELLING = "\u0e32\u0e19\u0e2d\u0eb2\u0e99។៕၊၏"


def with_plain_marks(text: str) -> str:
    text = _ABBREVIATION_STOP.sub("_", text)
    if ":" in text and "(" in text:
        text = _FROWN.sub(r":\1*", text)
    for mark, pattern in _STRAY_MARKS.items():
        if mark in text and (mark != "“" or text.count("“") != text.count("”")):
            text = pattern.sub(_without_stray_mark, text)
    if not text.isascii() and any(map(text.__contains__, _TELLING)):
        for mark, plain in _OTHER_MARKS:
            text = text.replace(mark, plain)
        text = "\n".join(map(_with_breaks_at_spaces, _THAI_STOP.sub("_", text).split("\n")))
    return text


def _without_stray_mark(match: re.Match[str]) -> str:
    if match.lastindex:
        return match[0]
    is_opening = match.string[match.end() : match.end() + 1].isalnum()
    return ("*" if is_opening else "”") * len(match[0])


def _with_breaks_at_spaces(line: str) -> str:
    if _LAO_STOP.search(line):
        return line
    phrases = [line[a:b] for a, b in itertools.pairwise([0, *(m.end() for m in _SPACE_IN_SCRIPT.finditer(line)), None])]
    for number, (before, after) in enumerate(itertools.pairwise(map(str.strip, phrases.copy()))):
        is_linked = before.endswith(_NEVER_LAST) or after.startswith(_NEVER_FIRST) or "_" in after[:2]  # "พ.ศ."
        if min(len(before), len(after)) >= _LEAST_PHRASE and not is_linked:
            phrases[number] = phrases[number][:-1] + "\n"
    return "".join(phrases)
