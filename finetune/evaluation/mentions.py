"""The names and numbers of a summary that its document lacks."""

import functools
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

import regex

from finetune.evaluation.qualifiers import Qualifiers, currencies_in
from gapsum.text.rouge_words import whole_words
from gapsum.text.stop_words import STOP_WORDS

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_CAPITALIZED = regex.compile(r"\p{Lu}[\p{L}\p{M}]+")
# Capitalized, and no part of the name that follows.
_TITLES = frozenset(["mr", "mrs", "ms", "miss", "dr", "prof", "sir", "yesterday", "today", "meanwhile", "former"])

_UNDER_TWENTY = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_VALUES = {word: value for value, word in enumerate(_UNDER_TWENTY)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = rf"(?:{'|'.join(_POWERS)})\b"
_POWERS |= {"k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9}
_SMALL = rf"(?>(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_UNDER_TWENTY[1:10])}))?|{'|'.join(_UNDER_TWENTY)})\b)"
_NUMBER = regex.compile(
    # Tokenized text has "1, 000" and "1. 5".
    rf"(?:(?P<digits>\d+(?:[.,]\d+|, \d{{3}}\b|\. \d+)*)(?P<scales>(?:[ \xa0-]?{_SCALE})+| ?bn\b|(?:k|mn?|b)\b)?"
    # "Two hundred and three" is one number, and "two hundred and three hundred" are two.
    rf"|\b(?P<words>(?:{_SMALL}|a(?= {_SCALE}))"
    rf"(?:[ -](?P<scales>{_SCALE})(?: (?:and )?{_SMALL}(?![ -](?P=scales)))?)*))"
    r"(?P<percent>[ \xa0-]?(?:%|per ?cent\b|pc\b))?",
    regex.IGNORECASE,
)
_THOUSANDS_MARK = regex.compile(r", ?(?=\d{3}(?!\d))| ")
_INNER_SPACE = regex.compile(r"(?<=\d[.,]) (?=\d)")
_DECIMAL = regex.compile(r"\d+(?:\.\d+)?")
_RANGE = regex.compile(r" ?(?:[-–/]|to|and|or) ?(?:\p{Sc} ?)?")

# A value, and whether it is a percentage. One that is no plain number, such as a date, stays text.
_Reading = tuple[Decimal | str, bool]


class Mentions:
    """Those of a document. Case does not count, and numbers are compared by value: "5m" is "five million"."""

    def __init__(self, document: str) -> None:
        self._document, self.words = document, whole_words(document)

    @functools.cached_property
    def _vocabulary(self) -> set[str]:
        return set(self.words)

    @functools.cached_property
    def _spans(self) -> dict[_Reading, list[tuple[int, int]]]:
        """Where the document has each value."""
        found = defaultdict(list)
        for number, readings in _numbers(self._document):
            for reading in {*readings, *itertools.chain(*_parts(number[0]))}:
                found[reading].append(number.span())
        return dict(found)

    @functools.cached_property
    def _currencies(self) -> set[str]:
        return currencies_in(self._document)

    def names(self, sentence: str) -> Iterator[tuple[str, bool]]:
        """Each run of a name's words that the document has, or lacks, with whether it has them."""
        sentence = unicodedata.normalize("NFC", sentence)
        runs: list[tuple[int, int, bool]] = []
        for word in _name_words(sentence):
            start, is_there = word.start(), self._vocabulary.issuperset(whole_words(word[0]))
            if runs and runs[-1][1:] == (start - 1, is_there) and sentence[start - 1] in " -'’":
                start = runs.pop()[0]
            runs.append((start, word.end(), is_there))
        return ((sentence[start:end], is_there) for start, end, is_there in runs)

    def numbers(self, sentence: str, passage: str = "") -> Iterator[tuple[str, bool]]:
        """Yield each number with whether the document has it, with its sign, currency and comparator.

        A value that stands in `passage`, the part of the document that the sentence rests on, is compared there alone.
        """
        nearby = Mentions(passage)
        for number, readings in _numbers(sentence):
            if number[0].lower() == "one":  # It is mostly no count.
                continue
            if sources := nearby._qualifiers(readings) or self._qualifiers(readings):
                claimed = Qualifiers.of(sentence, *number.span())
                if any(claimed.follows_from(source, self._currencies) for source in sources):
                    yield number[0], True
                else:
                    yield sentence[claimed.start : claimed.end].strip(), False
            else:
                parts = _parts(number[0])
                yield number[0], bool(parts) and not any(map(self._spans.keys().isdisjoint, parts))

    def _qualifiers(self, readings: list[_Reading]) -> list[Qualifiers]:
        """Return those of each number in the document that has one of these values."""
        return [Qualifiers.of(self._document, *span) for reading in readings for span in self._spans.get(reading, ())]


def _name_words(sentence: str) -> list[regex.Match[str]]:
    """Capitals tell nothing in a headline, nor at the start of a sentence unless the next word has one too."""
    words = list(_WORD.finditer(sentence))
    telling = [word for word in words if word[0].lower() not in STOP_WORDS and not word[0][0].isdigit()]
    if not any(word[0].islower() for word in telling) and not sentence.rstrip("\"'”’)").endswith((".", "!", "?")):
        return []
    names = [word for word in telling if _CAPITALIZED.fullmatch(word[0])]
    if names and names[0] is words[0] and not (names[1:] and names[1].start() == names[0].end() + 1):
        del names[0]
    return [word for word in names if word[0].lower() not in _TITLES]


def _numbers(text: str) -> list[tuple[regex.Match[str], list[_Reading]]]:
    matches = list(_NUMBER.finditer(text))
    found = [(number, _readings(number, number)) for number in matches]
    for place, (first, last) in enumerate(itertools.pairwise(matches)):
        if _RANGE.fullmatch(text, first.end(), last.start()) and not (first["scales"] or first["percent"]):
            found[place][1].extend(_readings(first, last))  # "5 to 10 million"
            if (len(first[0]), len(last[0])) == (4, 2) and (first[0] + last[0]).isdecimal():  # "2019-20"
                found[place + 1][1].append((Decimal(first[0][:2] + last[0]), False))
    return found


def _parts(number: str) -> list[list[_Reading]]:
    """The readings of each, where it may be several numbers, as in "May 5, 200 people"."""
    pieces = _INNER_SPACE.split(number)
    return [readings for piece in pieces for _, readings in _numbers(piece)] if len(pieces) > 1 else []


def _readings(number: regex.Match[str], unit: regex.Match[str]) -> list[_Reading]:
    """The "m" of "5m" may be metres."""
    digits, is_percent = _THOUSANDS_MARK.sub("", number["digits"] or ""), bool(unit["percent"])
    if digits and not _DECIMAL.fullmatch(digits):
        return [(digits, is_percent)]
    scales = _WORD.findall((unit["scales"] or "").casefold())
    words = _WORD.findall((number["words"] or "").casefold()) + (scales if digits or unit is not number else [])
    total, group = Decimal(0), Decimal(digits or 0)
    for word in words:
        if word not in _POWERS:
            group += _VALUES.get(word, word == "a")
        elif word == "hundred":
            group *= 100
        else:
            total, group = (total + group.scaleb(_POWERS[word]) if group else total.scaleb(_POWERS[word])), Decimal(0)
    bare = [(Decimal(digits), False)] if digits and [len(it) for it in scales] == [1] else []
    return [(total + group, is_percent), *bare]
