"""Gives sentencex the sentence ends of the scripts whose marks it does not know, or misreads."""

import itertools
import re

import regex

from gapsum.text.stops.context import END, NO_END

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
_THAI_OR_LAO = re.compile(f"[{_THAI}{_LAO}]")

_REPLACEMENTS = {
    "។ល។": NO_END * 3,  # This is Khmer's "etc."
    "৷": "।",  # Bengali is often typed with this sign for the danda.
    "෴": "。",  # This is Sinhala's own full stop.
    "၊": ",",  # This is Myanmar's comma, and the next its "of".
    "၏": NO_END,
    "՜": NO_END,  # Armenian's exclamation mark stands inside the stressed word.
    "፡፡": NO_END + END,  # Ethiopic's full stop is often typed as two word spaces.
}
# sentencex lacks the full stops in these blocks: Khmer, Balinese, Coptic, medieval and vertical punctuation.
_BLOCKS = [*range(0x1780, 0x1800), *range(0x1B00, 0x1B80), *range(0x2C80, 0x2E80), *range(0xFE10, 0xFE20)]
_REPLACEMENTS |= dict.fromkeys(regex.findall(r"\p{Sentence_Terminal}", "".join(map(chr, _BLOCKS))), "。")
# Tibetan ends a sentence with one stroke or several. Those after the sign that opens a text end nothing.
_TIBETAN_STOP = re.compile(r"(?<=[\u0f40-\u0fbc་])[།༎](?: ?[།༎])*")
_WIDE_DOT_IN_WORD = re.compile(r"．(?<=[\dＡ-Ｚａ-ｚ]．)(?=[\dＡ-Ｚａ-ｚ])")
# Urdu also puts its full stop after initials, which are the names of Latin letters. Those that are words are left out.
_URDU_INITIAL = re.compile(r"\b(اے|بی|ڈی|ایف|ایچ|جے|ایل|ایم|این|کیو|آر|ایس|ٹی|ڈبلیو)۔")
# A text needs `mark_script_stops` only if it has one of these characters.
SCRIPT_CHARACTERS = re.compile("[՜۔৷෴\u0e00-\u109f፡\u1780-\u17ff\u1b00-\u1b7f\u2cf9-\u2e61︒-︖．]")


def mark_script_stops(text: str) -> str:
    """Return a text of the same length, whose sentences end in marks that sentencex knows or in line breaks."""
    for mark, replacement in _REPLACEMENTS.items():
        text = text.replace(mark, replacement)
    text = _WIDE_DOT_IN_WORD.sub(NO_END, text)
    if "།" in text or "༎" in text:
        text = _TIBETAN_STOP.sub(lambda strokes: "。".rjust(len(strokes[0]), NO_END), text)
    if "۔" in text:
        text = _URDU_INITIAL.sub(rf"\1{NO_END}", text)
    if _THAI_OR_LAO.search(text):
        text = _THAI_STOP.sub(NO_END, text)
        text = "\n".join(map(_break_at_spaces, text.split("\n")))
    return text


def _break_at_spaces(line: str) -> str:
    """Turn into line breaks the spaces that end Thai or Lao sentences, unless the line has Lao full stops."""
    if _LAO_STOP.search(line):
        return line
    cuts = [space.end() for space in _SPACE_IN_SCRIPT.finditer(line)]
    phrases = [line[start:end] for start, end in itertools.pairwise([0, *cuts, len(line)])]
    stripped_phrases = [phrase.strip() for phrase in phrases]
    for number, (before, after) in enumerate(itertools.pairwise(stripped_phrases)):
        abbreviation_follows = NO_END in after[:2]  # An example is "พ.ศ.", whose full stops are already replaced.
        is_linked = before.endswith(_NEVER_LAST) or after.startswith(_NEVER_FIRST) or abbreviation_follows
        if min(len(before), len(after)) >= _MIN_PHRASE_LENGTH and not is_linked:
            phrases[number] = phrases[number][:-1] + "\n"
    return "".join(phrases)
