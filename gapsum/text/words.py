"""Words, in any script."""

from collections.abc import Iterable

import regex

from gapsum.text.rules import FIRST_RULES, TEXT_RULES

# Lowers ASCII letters, turns ASCII that is in no word into spaces, and leaves the bytes of other characters alone.
_FOLD_ASCII = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
TEXT_END = "A"  # No word has a capital.
_FOLD_TEXTS = _FOLD_ASCII[:255] + TEXT_END.encode()  # UTF-8 never uses the last byte.
_COMMON_MARKS = tuple(mark.encode() for mark in "’‘“”—–…\xa0")  # Without them, most English is ASCII.

_IN_WORD = r"[\p{L}\p{M}\p{N}]"
# Unicode gives the kana's length marks to no script.
_BY_CHARACTER = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70"
_WORD = regex.compile(rf"[{_IN_WORD}--[{_BY_CHARACTER}]]+|{_IN_WORD}", regex.VERSION1)
_FIRST_WORD = regex.compile(rf"[{_IN_WORD}--[{_BY_CHARACTER}\p{{Thai}}]]+|{_IN_WORD}", regex.VERSION1)
_BY_DICTIONARY = regex.compile(r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{M}]]+", regex.VERSION1)


def words(text: str, rules: int = TEXT_RULES) -> list[str]:
    """Case-folded runs of letters, marks and digits.

    Each Han or kana character is a word. ICU's dictionaries divide Thai, Lao, Khmer and Myanmar.
    """
    runs = text.encode(errors="replace").translate(_FOLD_ASCII).decode().split()
    return runs if text.isascii() else _words_in(runs, rules)


def words_of_all(texts: Iterable[str], rules: int = TEXT_RULES) -> list[str]:
    """Each text's `words`, followed by `TEXT_END`. Several times quicker for many short texts."""
    joined = b" \xff ".join([text.encode("utf-8", "replace") for text in (*texts, "")])
    for mark in _COMMON_MARKS:
        joined = joined.replace(mark, b" ")
    return _words_in(joined.translate(_FOLD_TEXTS).decode().split(), rules)


def _words_in(runs: list[str], rules: int) -> list[str]:
    found = []
    for run in runs:  # The patterns are several times slower than the table, so they see only what they must.
        if run.isascii():
            found.append(run)
        elif rules == FIRST_RULES:
            found += _FIRST_WORD.findall(run.casefold())
        else:
            found += _WORD.findall(_BY_DICTIONARY.sub(_with_spaces, run.casefold()))
    return found


def _with_spaces(letters: regex.Match[str]) -> str:
    from icu4py.breakers import WordBreaker  # Most text never needs it.

    return f" {' '.join(WordBreaker(letters[0], 'und'))} "  # The script chooses the dictionary.
