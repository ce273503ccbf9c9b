"""The words that ROUGE compares: rouge-score's in English, and whole words in other languages."""

import functools
import sys
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from gapsum.text.rules import TEXT_RULES
from gapsum.text.words import words

Tokenize = Callable[[str], list[str]]

# Frequent in English and rare in other languages, unlike "a", "in", "is", "of" or "was".
_ENGLISH_WORDS = """
the and to with from that this these has have been were are be by it its his she they their them who which what when
where would could should not but after about said says you your our there than into out up
"""
_ENGLISH = frozenset(_ENGLISH_WORDS.split())


def tokenizer_for(texts: Iterable[str], language: str = "en", rules: int = TEXT_RULES) -> Tokenize:
    """The one rule for texts that are compared with each other."""
    if language != "en":
        return functools.partial(whole_words, rules=rules)
    return english_stems if reads_as_english(" ".join(texts), rules) else functools.partial(mixed_stems, rules=rules)


def reads_as_english(text: str, rules: int = TEXT_RULES) -> bool:
    """Whether words with letters outside ASCII are no more than the common English words."""
    if text.isascii():
        return True
    found = whole_words(text, rules)
    foreign = sum(any(c.isalpha() and not c.isascii() for c in word) for word in found if not word.isascii())
    return not foreign or foreign <= sum(map(_ENGLISH.__contains__, found))


def english_stems(text: str) -> list[str]:
    """rouge-score's tokens. Whatever is not ASCII ends a word, so "Müller" is "m" and "ller"."""
    return list(map(porter_stem, words(text if text.isascii() else text.lower().encode("ascii", "replace").decode())))


def mixed_stems(text: str, rules: int = TEXT_RULES) -> list[str]:
    """Whole words, of which those in ASCII are stemmed."""
    return [porter_stem(word) if word.isascii() else word for word in whole_words(text, rules)]


def whole_words(text: str, rules: int = TEXT_RULES) -> list[str]:
    return words(unicodedata.normalize("NFC", text), rules)


def load_stemmer_alone() -> None:
    """Import nltk without its optional scipy and scikit-learn, which take most of that time.

    Only for a command's own process: a program that calls gapsum may need the parts of nltk that use them.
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
    return _rouge_score_tokenizer()(word)[0]


@functools.cache
def _rouge_score_tokenizer() -> Tokenize:
    from rouge_score.tokenizers import DefaultTokenizer  # It imports all of nltk, which is slow.

    return DefaultTokenizer(use_stemmer=True).tokenize
