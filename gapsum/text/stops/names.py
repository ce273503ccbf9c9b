"""Tells the dot of a name, as in "ASP.NET", from a full stop that lacks its space, as in "ended.The next"."""

import regex

from gapsum.text.wrapping import NEVER_LAST_WORDS, OFTEN_FIRST_WORDS

# These are the endings of domains, files and libraries. Those that often open a sentence, as "US" does, are left out.
_ENDING_LIST = """
com org net edu gov mil info biz io js ts py rb cpp php asp aspx jsp htm html css xml json yml yaml toml ini cfg csv tsv
txt md pdf doc docx xls xlsx ppt pptx rtf jpg jpeg png gif bmp svg tif tiff mp3 mp4 wav avi mov zip rar gz exe dll bat
"""
_ENDINGS = frozenset(_ENDING_LIST.split())
# These count only after a word with a capital, since "It ended.TV crews left" has two sentences.
_ENDINGS_OF_BRANDS = _ENDINGS | {"ai", "fm", "tv"}
_ORDINARY_WORDS = ("Bat", "Doc", "Gov", "Info", "Zip")

_REACH = 48  # This many characters before a dot hold the words that the rules look at.
_OPENING_MARKS = "([{<\"'“‘„«`*"
# Only letters that have a case count, since Chinese and Japanese put no space around a Latin name.
_STEM = regex.compile(r"[\p{Cased}\d]*$", regex.REVERSE)
_WORDS_AFTER_DOT = regex.compile(r"(?P<ending>[\p{Cased}\d]+)(?:(?P<call>\(\S)| (?P<next_word>\w\w+))?")
_SMALL_LETTER = regex.compile(r"(?!\p{Georgian})\p{Ll}")  # Georgian begins its sentences with small letters.


def is_part_of_name(line: str, dot: int) -> bool:
    """Return whether the dot at this position belongs to a name. Without evidence, it is taken for a full stop."""
    after = _WORDS_AFTER_DOT.match(line, dot + 1)
    if not after:
        return False
    *_, previous_word, before = "", *line[max(dot - _REACH, 0) : dot].split(" ")
    if before.endswith((".", "…")):
        return False
    ending = after["ending"]
    is_known = ending.lower() in _ENDINGS
    if _SMALL_LETTER.match(ending) or (is_known and ending.isupper()):
        return True
    # Where the next word is in capitals too, they are those of a heading.
    is_acronym = len(ending) > 1 and ending[:2].isupper() and not (after["next_word"] or "").isupper()

    if not before.strip(_OPENING_MARKS) or before.endswith(("/", "\\", "-")):  # The dot begins a word, as in ".Net".
        return is_known or is_acronym or (_ends_no_sentence(previous_word) and ending not in OFTEN_FIRST_WORDS)
    stem = _STEM.findall(before)[0]
    if not stem[:1].isupper():
        return stem == "www" or ending in ("Com", "Org", "Js")
    if after["call"] or (is_acronym and len(stem) > 1 and stem.isupper()):  # As in "Console.Write(x)" and "DSY.PA".
        return True
    return ending.lower() in _ENDINGS_OF_BRANDS and ending not in _ORDINARY_WORDS


def _ends_no_sentence(word: str) -> bool:
    """Return whether no full stop can follow this word, which is empty at the start of a line."""
    return not word or word[-1] in ".?!:," or word.lower() in NEVER_LAST_WORDS
