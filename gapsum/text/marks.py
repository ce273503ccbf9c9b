"""Makes a copy of a text for sentencex, in which punctuation that would mislead it is replaced.

The copy is as long as the text, so its cuts are the text's. Each pattern begins with one fixed character, which `re`
finds several times faster than one of a set.
"""

import itertools
import re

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

# Thai ends a sentence with a space, and so does some Lao. The full stops of Thai are those of abbreviations.
_THAI, _LAO = "\u0e01-\u0e3a\u0e40-\u0e4e", "\u0e81-\u0ece"
_THAI_STOP = re.compile(rf"\.(?<=[{_THAI}]\.)(?!(?<=[{_THAI}]{{12}}\.)\s)")
# The spaces around the sign for a repeated word end nothing.
_SPACE_IN_SCRIPT = re.compile(rf"(?<=[{_THAI}{_LAO}”)])[ \u200b]* (?=[{_THAI}{_LAO}])(?![ๆໆ])(?<![ๆໆ] )")
_LAO_STOP = re.compile(rf"[{_LAO}]\.(?:\s|$)")
_MIN_PHRASE_LENGTH = 10  # Shorter ones are mostly names and the items of a list.
# These mean "and", "or", "which", "that", "such as" and the like.
_LINKING_WORDS = ("และ", "หรือ", "ซึ่ง", "เช่น", "ได้แก่", "คือ", "ແລະ", "ຫຼື", "ເຊິ່ງ", "ເຊັ່ນ")
_NEVER_FIRST, _NEVER_LAST = (*_LINKING_WORDS, "เพื่อให้", "โดยเฉพาะ", "รวมถึง", "รวมทั้ง"), (*_LINKING_WORDS, "ว่า", "ວ່າ")
# sentencex does not know Khmer's full stops, and takes Myanmar's comma and its "of" for ones.
_KHMER_AND_MYANMAR_MARKS = (("។ល។", "___"), ("។", "。"), ("៕", "。"), ("၊", ","), ("၏", "_"))
# A line in Thai, Lao, Khmer or Myanmar has one of these characters, which are found far faster than a range.
_SCRIPT_INDICATORS = "\u0e32\u0e19\u0e2d\u0eb2\u0e99។៕၊၏"


def normalize_marks(text: str) -> str:
    """Return a text of the same length in which no punctuation misleads sentencex."""
    text = _ABBREVIATION_STOP.sub("_", text)
    if ":" in text and "(" in text:  # The bracket in the emoticon ":(" opens nothing.
        text = _FROWN.sub(r":\1*", text)
    for mark, pattern in _STRAY_MARKS.items():
        if mark not in text:
            continue
        if mark == "“" and text.count("“") == text.count("”"):
            continue
        text = pattern.sub(_replace_stray_mark, text)
    if not text.isascii() and any(indicator in text for indicator in _SCRIPT_INDICATORS):
        for mark, replacement in _KHMER_AND_MYANMAR_MARKS:
            text = text.replace(mark, replacement)
        text = _THAI_STOP.sub("_", text)
        text = "\n".join(map(_break_at_spaces, text.split("\n")))
    return text


def _replace_stray_mark(match: re.Match[str]) -> str:
    """Return the replacement for a stray quotation mark. A true pair of marks stays as it is."""
    if match.lastindex:
        return match[0]
    is_opening = match.string[match.end() : match.end() + 1].isalnum()
    return ("*" if is_opening else "”") * len(match[0])


def _break_at_spaces(line: str) -> str:
    """Turn into line breaks the spaces that end Thai or Lao sentences, unless the line has Lao full stops."""
    if _LAO_STOP.search(line):
        return line
    cuts = [space.end() for space in _SPACE_IN_SCRIPT.finditer(line)]
    phrases = [line[start:end] for start, end in itertools.pairwise([0, *cuts, len(line)])]
    stripped_phrases = [phrase.strip() for phrase in phrases]
    for number, (before, after) in enumerate(itertools.pairwise(stripped_phrases)):
        abbreviation_follows = "_" in after[:2]  # An example is "พ.ศ.", whose full stops are already replaced.
        is_linked = before.endswith(_NEVER_LAST) or after.startswith(_NEVER_FIRST) or abbreviation_follows
        if min(len(before), len(after)) >= _MIN_PHRASE_LENGTH and not is_linked:
            phrases[number] = phrases[number][:-1] + "\n"
    return "".join(phrases)
