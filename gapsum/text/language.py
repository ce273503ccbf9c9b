"""Decides the language of a command's text: by its flag, by what its input has stored, or by detection on a sample."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from gapsum.commands.settings import setting
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once
from gapsum.text.sentences import check_language
from gapsum.text.stop_words import STOP_WORDS
from gapsum.text.words import words

T = TypeVar("T")

ENGLISH = "en"
# Detection reads the beginnings of this many texts.
SAMPLE_TEXTS = 200
_CHARACTERS_OF_A_TEXT = 1000
# Short texts, such as headlines, are joined into passages of this length, on which the classifier is more certain.
_PASSAGE_CHARACTERS = 300
# On fewer different words the classifier is often certain and wrong.
_MIN_DIFFERENT_WORDS = 20
# A passage counts for a language above this probability. Numbers, tables and made-up words stay below it.
_MIN_PROBABILITY = 0.9
# The share of the sample's characters that must count for one language.
_MIN_SHARE = 0.6
# About 0.4 of English words are function words. A sample above this share needs no classifier, which is slow to load.
_MIN_ENGLISH_STOP_WORD_SHARE = 0.3

# The classifier's labels for varieties that have no ISO 639-1 code, each with the code whose rules suit it.
_CODE_OF_LABEL = {
    "ary": "ar",
    "arz": "ar",
    "fuv": "ff",
    "grc": "el",
    "gug": "gn",
    "hbo": "he",
    "kik": "ki",
    "ltg": "lv",
    "pcm": "en",
    "sdh": "ku",
    "uzs": "uz",
    "wuu": "zh",
    "yue": "zh",
}
# The classifier cannot tell these apart reliably, so a text in one does not contradict another.
_CLOSE_LANGUAGES = ({"bs", "hr", "sr"}, {"id", "ms"}, {"nb", "nn", "no"}, {"fil", "tl"})


def language_setting(description: str, *, also: str | None = None, topic: str | None = None) -> Any:
    """Declare a command's `--language`, which may be left out. It takes a known code, or the word in `also`."""

    def checked(code: Any) -> Any:
        if isinstance(code, str) and code != also:  # The settings refuse any other type themselves.
            check_language(code)
        return code

    return setting(description, None, metavar="CODE", convert=checked, topic=topic)


class StoredLanguage(NamedTuple):
    """A language that one of a command's inputs has stored."""

    code: str
    # The input, worded to follow "from" in a message.
    source: str
    # Whether even English is kept against the text, as it must be where a command repeats the work of its input.
    is_binding: bool = False


def choose_language(given: str | None, stored: StoredLanguage | None, *samples: Iterable[str]) -> str:
    """Return the language that `find_language` finds, or else English, and say which and why."""
    if given:
        return given
    sample_beginnings = [_beginnings(texts) for texts in samples]
    language = find_language(None, stored, *sample_beginnings)
    if language is None and not all(map(_is_little_ascii, sample_beginnings)):
        announce_language(ENGLISH, "since no one language was detected in the text")
    return language or ENGLISH


def find_language(given: str | None, stored: StoredLanguage | None, *samples: Iterable[str]) -> str | None:
    """Return the language of `--language`, or else the stored one, or else any detected one, and say which and why.

    The first of `samples` whose language is clear counts. With a flag, none is read. Stored English gives way to text
    that is plainly in another language, since English is also what gets stored when nobody chooses. Any other stored
    language is kept, with a warning.
    """
    if given:
        return given
    detected = next(filter(None, map(detect_language, samples)), None)
    if stored is None:
        if detected:
            announce_language(detected, "detected in the text")
        return detected

    if detected is None or not _contradicts(detected, stored.code):
        announce_language(stored.code, f"from {stored.source}")
    elif stored.code == ENGLISH and not stored.is_binding:
        announce_language(detected, f"detected in the text, although {stored.source} has {stored.code}")
        return detected
    else:
        say_once(
            f"Warning: The language is {stored.code}, from {stored.source}, but the text reads as {detected}. "
            f"If that is right, give --language {detected}."
        )
    return stored.code


def announce_language(language: str, reason: str) -> None:
    """Tell the user which language is taken without `--language`, and why."""
    say_once(f"Language: {language}, {reason}. --language overrides it.")


def warn_of_english_stop_words(language: str) -> None:
    """Warn that `--drop-stop-words` has no list for this language, unless it is English."""
    if language != ENGLISH:
        say_once(f"Warning: --drop-stop-words knows only English stop words, and the language is {language}.")


def _is_little_ascii(texts: list[str]) -> bool:
    """Return whether the texts are too little to judge, and show no sign of a language other than English."""
    text = " ".join(texts)
    return text.isascii() and len(set(words(text))) < _MIN_DIFFERENT_WORDS


def read_ahead(items: Iterable[T], *, may_wait: bool = False) -> tuple[list[T], Iterator[T]]:
    """Return the first items as a sample for detection, and an iterator over all items.

    With `may_wait` the sample is one item, since the writer of a pipe may wait for an answer before it sends more. An
    error in reading the sample is raised by the iterator, after the items that came before it.
    """
    remaining, sample = iter(items), []
    try:
        for item in itertools.islice(remaining, 1 if may_wait else SAMPLE_TEXTS):
            sample.append(item)
    except GapsumError as error:
        remaining = _raising(error)
    return sample, itertools.chain(sample, remaining)


def _raising(error: Exception) -> Iterator[Any]:
    """Return an iterator that raises `error` when it is advanced."""
    yield from ()
    raise error


# Detection


def detect_language(texts: Iterable[str]) -> str | None:
    """Return the language that most of the first texts are plainly in, or None if they are too few, mixed or unclear.

    The same texts always give the same result, which is a code that the sentence splitter accepts.
    """
    beginnings = _beginnings(texts)
    sample_words = words(" ".join(beginnings))
    if len(set(sample_words)) < _MIN_DIFFERENT_WORDS:
        return None
    if sum(word in STOP_WORDS for word in sample_words) >= _MIN_ENGLISH_STOP_WORD_SHARE * len(sample_words):
        return ENGLISH

    characters: Counter[str] = Counter()
    for passage in batches_of_at_least(beginnings, len, _PASSAGE_CHARACTERS):
        if language := _language_of_passage(" ".join(passage)):
            characters[language] += sum(map(len, passage))
    if not characters:
        return None
    language = max(characters, key=characters.__getitem__)
    in_language = sum(characters[code] for code in _close_languages(language))
    return language if in_language >= _MIN_SHARE * sum(map(len, beginnings)) else None


def _beginnings(texts: Iterable[str]) -> list[str]:
    """Return the parts of the texts that detection reads."""
    return [text[:_CHARACTERS_OF_A_TEXT] for text in itertools.islice(texts, SAMPLE_TEXTS)]


def _language_of_passage(passage: str) -> str | None:
    """Return the code of a passage's language, or None if the classifier is not certain of one that has a code."""
    ranking = [(code_of_label(label), probability) for label, probability in _classifier().rank(passage)]
    language, _ = ranking[0]
    if language is None:
        return None
    close_languages = _close_languages(language)
    probability = sum(probability for code, probability in ranking if code in close_languages)
    return language if probability >= _MIN_PROBABILITY else None


def _contradicts(detected: str, language: str) -> bool:
    """Return whether a text in `language` would not be detected as `detected`.

    The classifier takes a language that it lacks for a related one, as Tigrinya for Amharic.
    """
    close_languages = _close_languages(language)
    if detected in close_languages:
        return False
    return detected == ENGLISH or not close_languages.isdisjoint(map(code_of_label, known_labels()))


def _close_languages(language: str) -> set[str]:
    """Return the language along with those that the classifier confuses with it."""
    return next((group for group in _CLOSE_LANGUAGES if language in group), {language})


@functools.cache
def code_of_label(label: str) -> str | None:
    """Return the value of `--language` for an ISO 639 code such as the classifier's, or None if it takes none."""
    code = _CODE_OF_LABEL.get(label, label)
    try:
        check_language(code)
    except GapsumError:
        return None
    return code


def likeliest_label(text: str) -> str:
    """Return the classifier's label for one text, however uncertain that is. Most labels are ISO 639-1 codes."""
    label, _ = _classifier().classify(text)
    return label


def known_labels() -> list[str]:
    """Return all labels that `likeliest_label` can give."""
    return _classifier().labels


@functools.cache
def _classifier() -> Any:
    """Load py3langid's model, which takes about half a second."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
