"""Splits text into the words that ROUGE compares: rouge-score's in English, and whole words in other languages."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from gapsum.text.words import without_ignorable, words

Tokenize = Callable[[str], list[str]]

# These words are frequent in English and rare in other languages, unlike "a", "in", "is", "of" or "was".
_ENGLISH_WORDS = """
the and to with from that this these has have been were are be by it its his she they their them who which what when
where would could should not but after about said says you your our there than into out up
"""
_ENGLISH = frozenset(_ENGLISH_WORDS.split())


def choose_word_splitter(texts: Iterable[str], language: str = "en") -> Tokenize:
    """Return the one function that splits all of these texts into words, so that they can be compared."""
    if language != "en":
        return functools.partial(whole_words, language=language)
    return english_stems if reads_as_english(" ".join(texts)) else mixed_stems


def reads_as_english(text: str) -> bool:
    """Return whether the text has at least as many common English words as words with letters outside ASCII."""
    if text.isascii():
        return True
    text_words = words(text)
    foreign = sum(_has_non_ascii_letter(word) for word in text_words if not word.isascii())
    return foreign == 0 or foreign <= sum(word in _ENGLISH for word in text_words)


def _has_non_ascii_letter(word: str) -> bool:
    return any(character.isalpha() and not character.isascii() for character in word)


def english_stems(text: str) -> list[str]:
    """Return rouge-score's tokens. Whatever is not ASCII ends a word, so "Müller" is "m" and "ller".

    Unlike in rouge-score, an invisible character such as a soft hyphen does not end a word.
    """
    if not text.isascii():
        text = without_ignorable(text).lower().encode("ascii", "replace").decode()
    return list(map(porter_stem, words(text)))


def mixed_stems(text: str, language: str = "en") -> list[str]:
    """Return the text's whole words, and stem those that are ASCII."""
    return [porter_stem(word) if word.isascii() else word for word in words(text, language)]


def whole_words(text: str, language: str = "en") -> list[str]:
    """Return the text's words without stemming."""
    return words(text, language)


def import_stemmer_without_scipy() -> None:
    """Import nltk without its optional scipy and scikit-learn, which take most of its import time.

    Call this only in a command's own process: a program that calls gapsum may need the parts of nltk that use them.
    """
    hidden: dict[str, Any] = {name: None for name in ("scipy", "sklearn") if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        _rouge_score_tokenizer()
    finally:
        for name in hidden:
            del sys.modules[name]


@functools.lru_cache(maxsize=1 << 18)
def porter_stem(word: str) -> str:
    """Return the stem that rouge-score gives an ASCII word."""
    return _rouge_score_tokenizer()(word)[0]


@functools.cache
def _rouge_score_tokenizer() -> Tokenize:
    from rouge_score.tokenizers import DefaultTokenizer  # This imports all of nltk, which is slow.

    return DefaultTokenizer(use_stemmer=True).tokenize
