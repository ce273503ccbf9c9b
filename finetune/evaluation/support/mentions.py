"""Find the names and numbers in a summary, and check whether its document has them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex

from finetune.evaluation.support.qualifiers import Qualifiers, currencies_in
from gapsum.text.rouge_words import whole_words
from gapsum.text.stop_words import STOP_WORDS
from gapsum.text.words import canonical, without_ignorable

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_CAPITALIZED = regex.compile(r"\p{Lu}[\p{L}\p{M}]+")
# These words are capitalized before a name, but are not part of it.
_TITLES = frozenset(["mr", "mrs", "ms", "miss", "dr", "prof", "sir", "yesterday", "today", "meanwhile", "former"])

_UNDER_TWENTY = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_WORD_VALUES = {
    "a": 1,  # As in "a million".
    **{word: value for value, word in enumerate(_UNDER_TWENTY)},
    **{word: 10 * tens for tens, word in enumerate(_TENS, 2)},
}
_SCALE_WORDS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_POWERS_OF_TEN = _SCALE_WORDS | {"k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9}

_SCALE = rf"(?:{'|'.join(_SCALE_WORDS)})\b"
_TWENTY_TO_NINETY_NINE = rf"(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_UNDER_TWENTY[1:10])}))?"
_UNDER_A_HUNDRED = rf"(?>(?:{_TWENTY_TO_NINETY_NINE}|{'|'.join(_UNDER_TWENTY)})\b)"
# Tokenized text has a space inside "1, 000" and "1. 5".
_DIGITS = r"(?P<digits>\d+(?:[.,]\d+|, \d{3}\b|\. \d+)*)"
_SCALES_AFTER_DIGITS = rf"(?P<scales>(?:[ \xa0-]?{_SCALE})+| ?bn\b|(?:k|mn?|b)\b)"
# "Two hundred and three" is one number, but "two hundred and three hundred" is two, since the scale repeats.
_SCALE_AND_REMAINDER = rf"(?:[ -](?P<scales>{_SCALE})(?: (?:and )?{_UNDER_A_HUNDRED}(?![ -](?P=scales)))?)"
_SPELT_OUT = rf"\b(?P<words>(?:{_UNDER_A_HUNDRED}|a(?= {_SCALE})){_SCALE_AND_REMAINDER}*)"
_PERCENT = r"(?P<percent>[ \xa0-]?(?:%|per ?cent\b|pc\b))"
_NUMBER = regex.compile(rf"(?:{_DIGITS}{_SCALES_AFTER_DIGITS}?|{_SPELT_OUT}){_PERCENT}?", regex.IGNORECASE)

_THOUSANDS_MARK = regex.compile(r", ?(?=\d{3}(?!\d))| ")
_INNER_SPACE = regex.compile(r"(?<=\d[.,]) (?=\d)")
_DECIMAL = regex.compile(r"\d+(?:\.\d+)?")
_RANGE_JOINER = regex.compile(r" ?(?:[-–/]|to|and|or) ?(?:\p{Sc} ?)?")


class Mention(NamedTuple):
    """Holds a name or a number as a summary writes it, and whether the document has it."""

    text: str
    in_document: bool


class _Quantity(NamedTuple):
    """Holds one value that a number in a text may stand for."""

    # Digits that are no plain number, such as a date, stay a string.
    value: Decimal | str
    is_percent: bool


class _Number(NamedTuple):
    """Holds a number's place in a text, and all values that it may stand for."""

    match: regex.Match[str]
    quantities: list[_Quantity]


class _NameSpan(NamedTuple):
    """Marks consecutive words of a name that the document either all has or all lacks."""

    start: int
    end: int
    in_document: bool


class Mentions:
    """Looks up names and numbers in one document.

    Case is ignored, and numbers are compared by value, so "5m" matches "five million".
    """

    def __init__(self, document: str, language: str = "en") -> None:
        self._document = without_ignorable(document)
        self.language = language
        self.words = whole_words(document, language)

    @functools.cached_property
    def _vocabulary(self) -> set[str]:
        return set(self.words)

    @functools.cached_property
    def _spans(self) -> dict[_Quantity, list[tuple[int, int]]]:
        """Return the start and end of each place where the document has a quantity."""
        spans = defaultdict(list)
        for match, quantities in _find_numbers(self._document):
            for quantity in set(quantities).union(*_quantities_if_split(match[0])):
                spans[quantity].append(match.span())
        return dict(spans)

    @functools.cached_property
    def _currencies(self) -> set[str]:
        return currencies_in(self._document)

    def names(self, sentence: str) -> list[Mention]:
        """Return the names in a sentence. A name that the document has only in part is split into those parts."""
        sentence = canonical(sentence)
        spans: list[_NameSpan] = []
        for word in _find_name_words(sentence):
            span = _NameSpan(word.start(), word.end(), self._vocabulary.issuperset(whole_words(word[0], self.language)))
            if spans and _continues_name(sentence, spans[-1], span):
                spans[-1] = spans[-1]._replace(end=span.end)
            else:
                spans.append(span)
        return [Mention(sentence[span.start : span.end], span.in_document) for span in spans]

    def numbers(self, sentence: str, passage: str = "") -> Iterator[Mention]:
        """Yield the numbers in a sentence. The document must have each with the same sign, currency and comparator.

        `passage` is the part of the document that the sentence rests on. A value that it has is compared only there.
        """
        sentence = without_ignorable(sentence)
        in_passage = Mentions(passage)
        for match, quantities in _find_numbers(sentence):
            text = match[0]
            if text.lower() == "one":  # This word is seldom a count.
                continue
            sources = in_passage._qualifiers_of(quantities)
            if not sources:
                sources = self._qualifiers_of(quantities)
            if not sources:
                yield Mention(text, in_document=self._has_as_separate_numbers(text))
                continue
            claimed = Qualifiers.around(sentence, match.start(), match.end())
            if any(claimed.follows_from(source, self._currencies) for source in sources):
                yield Mention(text, in_document=True)
            else:
                # The value is right, so report the number together with the qualifiers that are wrong.
                yield Mention(sentence[claimed.start : claimed.end].strip(), in_document=False)

    def _qualifiers_of(self, quantities: list[_Quantity]) -> list[Qualifiers]:
        """Return the qualifiers of each number in the document that stands for one of these quantities."""
        spans = [span for quantity in quantities for span in self._spans.get(quantity, ())]
        return [Qualifiers.around(self._document, start, end) for start, end in spans]

    def _has_as_separate_numbers(self, text: str) -> bool:
        """Return whether `text` can be read as several numbers, and the document has each of them."""
        parts = _quantities_if_split(text)
        return len(parts) > 0 and all(not self._spans.keys().isdisjoint(quantities) for quantities in parts)


def _continues_name(sentence: str, previous: _NameSpan, following: _NameSpan) -> bool:
    """Return whether only a space, hyphen or apostrophe is between two spans, and the document treats them alike."""
    is_adjacent = following.start == previous.end + 1 and sentence[previous.end] in " -'’"
    return is_adjacent and following.in_document == previous.in_document


def _find_name_words(sentence: str) -> list[regex.Match[str]]:
    """Return the capitalized words that are probably part of a name."""
    words = list(_WORD.finditer(sentence))
    content_words = [word for word in words if word[0].lower() not in STOP_WORDS and not word[0][0].isdigit()]

    # A headline capitalizes every word, so its capitals mark no names.
    has_lower_case_word = any(word[0].islower() for word in content_words)
    has_end_mark = sentence.rstrip("\"'”’)").endswith((".", "!", "?"))
    if not has_lower_case_word and not has_end_mark:
        return []

    capitalized = [word for word in content_words if _CAPITALIZED.fullmatch(word[0])]
    # Every sentence starts with a capital, so its first word counts only if the next word has one too.
    if capitalized and capitalized[0] is words[0]:
        next_is_capitalized = len(capitalized) > 1 and capitalized[1].start() == capitalized[0].end() + 1
        if not next_is_capitalized:
            del capitalized[0]
    return [word for word in capitalized if word[0].lower() not in _TITLES]


def _find_numbers(text: str) -> list[_Number]:
    """Return the numbers in a text. One end of a range also gets the value that the other end implies."""
    numbers = [_Number(match, _parse_quantities(match, match)) for match in _NUMBER.finditer(text)]
    for first, second in itertools.pairwise(numbers):
        is_range = _RANGE_JOINER.fullmatch(text, first.match.end(), second.match.start())
        if not is_range or first.match["scales"] or first.match["percent"]:
            continue
        # The 5 in "5 to 10 million" may be 5 million.
        first.quantities.extend(_parse_quantities(first.match, second.match))
        # The 20 in "2019-20" may be 2020.
        year, short_year = first.match[0], second.match[0]
        if len(year) == 4 and len(short_year) == 2 and (year + short_year).isdecimal():
            second.quantities.append(_Quantity(Decimal(year[:2] + short_year), is_percent=False))
    return numbers


def _quantities_if_split(number: str) -> list[list[_Quantity]]:
    """Return the quantities of each part of a number that may be several, such as the "5, 200" in "May 5, 200 came".

    The result is empty if the number cannot be split.
    """
    pieces = _INNER_SPACE.split(number)
    if len(pieces) == 1:
        return []
    return [part.quantities for piece in pieces for part in _find_numbers(piece)]


def _parse_quantities(number: regex.Match[str], unit: regex.Match[str]) -> list[_Quantity]:
    """Return what `number` may stand for, with the scale and percent sign of `unit`.

    `unit` is the number itself, or the other end of its range.
    """
    digits = _THOUSANDS_MARK.sub("", number["digits"] or "")
    is_percent = bool(unit["percent"])
    if digits and not _DECIMAL.fullmatch(digits):
        return [_Quantity(digits, is_percent)]

    scales = _folded_words(unit["scales"])
    words = _folded_words(number["words"])
    # The words of a spelt-out number already include its own scales.
    if digits or unit is not number:
        words += scales
    start = Decimal(digits) if digits else Decimal(0)
    quantities = [_Quantity(_apply_number_words(start, words), is_percent)]
    # A single letter may be a unit instead of a scale: the "m" of "5m" may be metres.
    if digits and len(scales) == 1 and len(scales[0]) == 1:
        quantities.append(_Quantity(start, is_percent=False))
    return quantities


def _apply_number_words(start: Decimal, words: list[str]) -> Decimal:
    """Return the value of `start` followed by words such as "two", "hundred", "and" and "million"."""
    total = Decimal(0)
    # This is the value since the last scale of a thousand or more.
    group = start
    for word in words:
        if word not in _POWERS_OF_TEN:
            group += _WORD_VALUES.get(word, 0)
        elif word == "hundred":
            group *= 100
        elif group:
            total += group.scaleb(_POWERS_OF_TEN[word])
            group = Decimal(0)
        else:  # Two scales in a row multiply, as in "two thousand million".
            total = total.scaleb(_POWERS_OF_TEN[word])
    return total + group


def _folded_words(text: str | None) -> list[str]:
    """Return the words of an optional regex group, in lower case."""
    return _WORD.findall(text.casefold()) if text else []
