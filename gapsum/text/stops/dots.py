"""Finds the dots that may belong to an ordinal or an abbreviation, in languages other than English."""

import functools
import re

from gapsum.text.stops import abbreviations, ordinals
from gapsum.text.stops.context import NO_END, Dot

# The inner dots of "u.a." end nothing, and sentencex needs them to recognize the abbreviation.
_KNOWN_TO_SENTENCEX = re.compile(r".\.[a-z]")
_WORD_GOES_ON = re.compile(r"[,;:/]|-\w")  # As in "Hassan-II.-Moschee".
_SHORT_PART = re.compile(r"[^\W\d]{1,2}\.")
# In languages with ordinals, sentencex begins no sentence with a digit. So a year gets a capital for its first.
_YEAR_AFTER_DOT = re.compile(r"\. (?<!\d\d\.\d\d\. )(?<!\.\d\. )[12](?=\d{3}(?:/\d+)? [a-zäöü])")
_SMALL_LETTERS = re.compile(r"[^\W\d\u10d0-\u10ff](?!\))")  # Georgian has no capitals, and "a)" begins an item.


@functools.cache
def _doubtful_dot(language: str) -> re.Pattern[str]:
    """Return a pattern for the dots that need a closer look. Leaving out the plain ones makes `mark_dots` fast."""
    listed_endings = {re.escape(word[-3:]) for word in abbreviations.listed_words(language) if len(word) >= 3}
    return re.compile(
        rf"""\.(?<![^\W\d]{{6}}\.)  # A long word is no abbreviation.
        (?=[ ]*[^\W_]|{_WORD_GOES_ON.pattern})
        (?<![\s.)\]"'“”«»‘’]\.)(?<!^\.)
        (?!(?<=\d\.)\d)  # A number goes on.
        (?!(?<=[a-zß-ÿа-я]{{3}}\.)[ ][A-ZÀ-ÞА-Я]  # An ordinary word stands before a capital, and is no unit.
            (?<!(?:{"|".join(sorted(listed_endings))})...)(?<!\d[ ].{{6}}))""",
        re.VERBOSE,
    )


def mark_dots(text: str, language: str) -> str:
    """Return the text with `NO_END` or `END` in place of each dot whose meaning the words around it show."""
    has_capitals = not text.islower()
    has_script_stops = any(stop in text for stop in abbreviations.SCRIPT_STOPS)

    def judge(match: re.Match[str]) -> str:
        dot = Dot.at(text, match.start())
        is_spaced = text[match.end()] == " "
        if not dot.word or not dot.next:
            return "."
        if not dot.next[0].isalnum():  # The pattern lets only `_WORD_GOES_ON` through.
            return NO_END
        if not is_spaced and _KNOWN_TO_SENTENCEX.fullmatch(text, match.start() - 1, match.end() + 1):
            return "."
        if has_capitals and dot.next.islower() and _SMALL_LETTERS.match(dot.next):
            return NO_END
        if not is_spaced and len(dot.word) <= 3 and _SHORT_PART.match(dot.next):  # As in "PGS.TS."
            return NO_END
        if ordinals.NUMBER.fullmatch(dot.word) and ordinals.writes_ordinals(language):
            mark = ordinals.judge_number(dot, language)
            if mark != "." or not dot.word.isalpha():  # "I" and "V" may also be initials.
                return mark
        return abbreviations.judge_word(dot, language, has_script_stops and _script_stop_follows(text, match.end()))

    marked = _doubtful_dot(language).sub(judge, text)
    return _YEAR_AFTER_DOT.sub(". Y", marked) if ordinals.writes_ordinals(language) else marked


def _script_stop_follows(text: str, position: int) -> bool:
    """Return whether a script's own full stop follows within a sentence's length, in the same line."""
    rest = text[position : position + 300].partition("\n")[0]
    return any(stop in rest for stop in abbreviations.SCRIPT_STOPS)
