"""Splits text into words, in any script, in a form in which equal words compare equal."""

import re
import unicodedata
from collections.abc import Iterable

import regex

# This table lowers ASCII letters, turns ASCII that is in no word into spaces, and leaves all other bytes alone.
_FOLD_ASCII = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
TEXT_END = "A"  # It cannot be mistaken for a word, since words have no capitals.
_FOLD_TEXTS = _FOLD_ASCII[:255] + TEXT_END.encode()  # UTF-8 never uses the last byte.
_COMMON_MARKS = tuple(mark.encode() for mark in "’‘“”—–…\xa0")  # Without these, most English is ASCII.

# These are Unicode's invisible characters, such as the soft hyphen, the joiners and the marks of writing direction, and
# the tatweel, which only stretches an Arabic word.
_IGNORABLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u0640]+")
# Unicode's case folding has one exception: in these languages, "I" is the capital of the dotless i.
_TURKIC_LANGUAGES = ("tr", "az")
DOTLESS_I = "\u0131"

# The kana's length marks are listed by number, since Unicode gives them to no script.
_BY_CHARACTER = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70"
_SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# This is the inside of a character class, for the scripts that put no spaces between their words.
UNSPACED_SCRIPTS = rf"{_BY_CHARACTER}{_SOUTHEAST_ASIAN}\p{{Tibetan}}"

_WORD = regex.compile(
    rf"[\p{{L}}\p{{N}}--[{_BY_CHARACTER}]][\p{{L}}\p{{M}}\p{{N}}--[{_BY_CHARACTER}]]*|[\p{{L}}\p{{N}}]", regex.VERSION1
)
# Most words of Europe's languages have only these characters, which need nothing but case folding.
_PLAIN_WORD = re.compile("[0-9a-zÀ-ÖØ-öø-įıĹ-ňŌ-žЁА-яё]+")
# Most Chinese and Japanese has only these characters and marks, which need no folding at all.
_PLAIN_HAN_AND_KANA = "\u4e00-\u9fff々ぁ-ゖァ-ヺー"
_PLAIN_UNSPACED_RUN = re.compile(f"[0-9a-z{_PLAIN_HAN_AND_KANA}、。，・：；？！（）「」『』《》【】“”…—]+")
_PLAIN_UNSPACED_WORD = re.compile(f"[{_PLAIN_HAN_AND_KANA}]|[0-9a-z]+")
_BY_DICTIONARY = regex.compile(rf"[[{_SOUTHEAST_ASIAN}]&&[\p{{L}}\p{{M}}]]+", regex.VERSION1)
_HAN_AND_KANA = regex.compile(rf"[[{_BY_CHARACTER}]&&[\p{{L}}\p{{N}}]]+", regex.VERSION1)


def without_ignorable(text: str) -> str:
    """Return the text without the characters that are no part of a word's spelling, such as soft hyphens."""
    return text if text.isascii() else _IGNORABLE.sub("", text)


def canonical(text: str) -> str:
    """Return the text without ignorable characters, and with its accents composed (NFC)."""
    return unicodedata.normalize("NFC", without_ignorable(text))


def fold(text: str) -> str:
    """Return the canonical text, case-folded. The "İ" of any language becomes a plain "i"."""
    folded = canonical(text).casefold().replace("i\u0307", "i")
    return unicodedata.normalize("NFC", folded)  # Folding decomposes some letters.


def words(text: str, language: str = "en") -> list[str]:
    """Return the text's words: runs of letters and digits with their marks, after `fold`.

    Each Han or kana character is a word. ICU's dictionaries divide Thai, Lao, Khmer and Myanmar. The language decides
    only whether "I" is the capital of "i".
    """
    if language in _TURKIC_LANGUAGES:
        text = _lower_dotless_i(text)
    runs = text.encode(errors="replace").translate(_FOLD_ASCII).decode().split()
    return runs if text.isascii() else _split_non_ascii_runs(runs)


def words_of_all(texts: Iterable[str], language: str = "en") -> list[str]:
    """Return each text's `words`, followed by `TEXT_END`. For many short texts this is several times faster."""
    if language in _TURKIC_LANGUAGES:
        texts = map(_lower_dotless_i, texts)
    joined = b" \xff ".join([text.encode("utf-8", "replace") for text in (*texts, "")])
    for mark in _COMMON_MARKS:
        joined = joined.replace(mark, b" ")
    return _split_non_ascii_runs(joined.translate(_FOLD_TEXTS).decode().split())


def count_dictionary_words(text: str) -> int:
    """Return the number of words, with Chinese and Japanese divided by ICU's dictionary and not into characters."""
    if text.isascii():
        return len(words(text))
    spaced = _HAN_AND_KANA.sub(_insert_word_spaces, canonical(text))
    return len(words(_HAN_AND_KANA.sub("a", spaced)))  # Any letter can stand for a word that is only counted.


def _lower_dotless_i(text: str) -> str:
    """Return the text with each "I" in Turkish lower case. Composing comes first, since "İ" may be "I" and a dot."""
    return canonical(text).replace("I", DOTLESS_I)


def _split_non_ascii_runs(runs: list[str]) -> list[str]:
    """Return the words in these runs of characters. An ASCII run is one word already."""
    all_words = []
    for run in runs:
        if run.isascii():  # The patterns are several times slower than the translation table.
            all_words.append(run)
        elif _PLAIN_WORD.fullmatch(run):
            all_words.append(run.casefold())
        elif _PLAIN_UNSPACED_RUN.fullmatch(run):
            all_words += _PLAIN_UNSPACED_WORD.findall(run)
        else:
            all_words += _WORD.findall(_BY_DICTIONARY.sub(_insert_word_spaces, fold(run)))
    return all_words


def _insert_word_spaces(letters: regex.Match[str]) -> str:
    """Return the matched letters with spaces between their words. ICU chooses the dictionary by the script."""
    from icu4py.breakers import WordBreaker  # Most text never needs ICU.

    return f" {' '.join(WordBreaker(letters[0], 'und'))} "
