"""Splits text into words, in any script."""

from collections.abc import Iterable

import regex

# This table lowers ASCII letters, turns ASCII that is in no word into spaces, and leaves all other bytes alone.
_FOLD_ASCII = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
TEXT_END = "A"  # It cannot be mistaken for a word, since words have no capitals.
_FOLD_TEXTS = _FOLD_ASCII[:255] + TEXT_END.encode()  # UTF-8 never uses the last byte.
_COMMON_MARKS = tuple(mark.encode() for mark in "’‘“”—–…\xa0")  # Without these, most English is ASCII.

_IN_WORD = r"[\p{L}\p{M}\p{N}]"
# The kana's length marks are listed by number, since Unicode gives them to no script.
_BY_CHARACTER = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70"
_WORD = regex.compile(rf"[{_IN_WORD}--[{_BY_CHARACTER}]]+|{_IN_WORD}", regex.VERSION1)
_BY_DICTIONARY = regex.compile(r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{M}]]+", regex.VERSION1)


def words(text: str) -> list[str]:
    """Return the text's words: case-folded runs of letters, marks and digits.

    Each Han or kana character is a word. ICU's dictionaries divide Thai, Lao, Khmer and Myanmar.
    """
    runs = text.encode(errors="replace").translate(_FOLD_ASCII).decode().split()
    return runs if text.isascii() else _split_non_ascii_runs(runs)


def words_of_all(texts: Iterable[str]) -> list[str]:
    """Return each text's `words`, followed by `TEXT_END`. For many short texts this is several times faster."""
    joined = b" \xff ".join([text.encode("utf-8", "replace") for text in (*texts, "")])
    for mark in _COMMON_MARKS:
        joined = joined.replace(mark, b" ")
    return _split_non_ascii_runs(joined.translate(_FOLD_TEXTS).decode().split())


def _split_non_ascii_runs(runs: list[str]) -> list[str]:
    """Return the words in these runs of characters. An ASCII run is one word already."""
    all_words = []
    for run in runs:
        if run.isascii():  # The patterns are several times slower than the translation table.
            all_words.append(run)
        else:
            all_words += _WORD.findall(_BY_DICTIONARY.sub(_insert_word_spaces, run.casefold()))
    return all_words


def _insert_word_spaces(letters: regex.Match[str]) -> str:
    """Return the matched letters with spaces between their words. ICU chooses the dictionary by the script."""
    from icu4py.breakers import WordBreaker  # Most text never needs ICU.

    return f" {' '.join(WordBreaker(letters[0], 'und'))} "
