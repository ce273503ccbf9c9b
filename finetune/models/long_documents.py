"""Fits a document that is too long into a model's window: by choosing sentences, or by dividing it. Needs no torch.

Where sentences are chosen, the opening gets half of the window, since news and mail put their point first. The other
half goes to the sentences, from anywhere in the document, that best cover the words which it keeps returning to.
"""

import bisect
import heapq
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from finetune.models.codec import Codec
from gapsum.model.search.decoding import Decoding
from gapsum.text.sentences import spaced_sentences
from gapsum.text.words import words

# What a model reads of a document that overflows its window: chosen sentences, the beginning, or windows' summaries.
LongDocuments = Literal["select", "cut", "two-stage"]
CountTokens = Callable[[str], int]

_OPENING_SHARE = 0.5
# A word's weight is multiplied by this whenever a chosen sentence has the word.
_WEIGHT_KEPT = 0.5
# Added to a sentence's length, so that a heading of two frequent words does not beat a whole sentence.
_WORDS_ADDED = 6
# The window counts as full once so many sentences were too long for the room that is left.
_MOST_MISFITS = 16
# A sentence of up to this many tokens stays whole in a small window too, if it takes no more than half.
_LONG_SENTENCE_TOKENS = 64

# A document's tokens are estimated from so many of its characters.
_SAMPLE_CHARACTERS = 50_000
# Sentence ends seldom fall at equal distances, so windows are planned to be only this full.
_WINDOW_FILL = 0.9


# Choosing sentences


def selected_text(document: str, room: int, count_tokens: CountTokens, language: str) -> str:
    """Return the chosen sentences in the document's order, in at most `room` tokens, or "" if none fits."""
    sentences = spaced_sentences(document, language)
    pieces = [piece for sentence in sentences for piece in _pieces(sentence, room, count_tokens)]
    chosen = choose_sentences(pieces, room, count_tokens)
    while chosen:
        text = "".join(pieces[number] for number in sorted(chosen)).rstrip()
        if count_tokens(text) <= room:
            return text
        chosen.pop()  # Joined sentences can have more tokens than their sum, as when line breaks are tokens.
    return ""


def choose_sentences(sentences: Sequence[str], room: int, count_tokens: CountTokens) -> list[int]:
    """Return the numbers of the sentences that fill `room` tokens, in the order in which they were chosen."""
    coverage = _Coverage(sentences)
    chosen: list[int] = []
    used = 0

    def take_if_it_fits(number: int) -> bool:
        nonlocal used
        tokens = count_tokens(sentences[number])
        if used + tokens > room:
            return False
        used += tokens
        chosen.append(number)
        coverage.mark_as_covered(number)
        return True

    for number in range(len(sentences)):
        if used >= _OPENING_SHARE * room or not take_if_it_fits(number):
            break
    misfits = 0
    for number in coverage.best_first(range(len(chosen), len(sentences))):
        misfits += not take_if_it_fits(number)
        if misfits == _MOST_MISFITS:
            break
    return chosen


class _Coverage:
    """Rates sentences by the weight of their words, and lowers the weight of words that are covered.

    A word that occurs in k of n sentences weighs √(k - 1) · ln(n / k). A word that occurs once is no topic, and one
    that occurs everywhere is a function word, so no language needs a list of stop words.
    """

    def __init__(self, sentences: Sequence[str]) -> None:
        sentence_words = [words(sentence) for sentence in sentences]
        self._lengths = [len(found) + _WORDS_ADDED for found in sentence_words]
        self._distinct_words = [tuple(dict.fromkeys(found)) for found in sentence_words]
        counts = Counter(word for distinct in self._distinct_words for word in distinct)
        self._weights = {
            word: math.sqrt(count - 1) * math.log(len(sentences) / count) for word, count in counts.items()
        }

    def mark_as_covered(self, number: int) -> None:
        for word in self._distinct_words[number]:
            self._weights[word] *= _WEIGHT_KEPT

    def best_first(self, numbers: range) -> Iterator[int]:
        """Yield the best of the remaining sentences each time, under the weights of that moment.

        Weights only fall, so a sentence needs a new rating only when it comes to the top of the heap.
        """
        heap = [(-self._gain(number), number) for number in numbers]
        heapq.heapify(heap)
        while heap:
            rated_as, number = heap[0]
            current = -self._gain(number)
            if current == rated_as:
                heapq.heappop(heap)
                yield number
            else:
                heapq.heapreplace(heap, (current, number))

    def _gain(self, number: int) -> float:
        return sum(self._weights[word] for word in self._distinct_words[number]) / self._lengths[number]


def _pieces(sentence: str, room: int, count_tokens: CountTokens) -> list[str]:
    """Divide a sentence that would crowd out the others, as a transcript's turn without full stops does."""
    most_tokens = max(room // 4, min(_LONG_SENTENCE_TOKENS, room // 2))
    # Counting every sentence's tokens would be slow, and at two characters a token this one fits.
    if len(sentence) <= 2 * most_tokens or count_tokens(sentence) <= most_tokens:
        return [sentence]
    characters = max(room // 3, 1)  # A piece then fits even where each character takes three tokens.
    return re.findall(rf".{{1,{characters}}}(?:\s+|\Z)|.{{{characters}}}", sentence, re.DOTALL)


# Dividing into windows


def windows_of(text: str, codec: Codec, decoding: Decoding) -> list[str]:
    """Divide a text into parts of about equal length that each fit the model's window.

    The parts end with sentences, or within an overlong sentence with words or characters.
    """
    if len(text) < 2 or not codec.source(text, decoding.input_tokens, decoding.prefix).cut:
        return [text]
    units = spaced_sentences(text.strip(), decoding.language)
    text = "".join(units)  # Its wrapped lines are joined in the sentences.
    if len(units) < 2:
        units = re.findall(r"\S+\s*", text)
    ends = list(itertools.accumulate(map(len, units)))[:-1] if len(units) > 1 else range(1, len(text))
    sample = text[:_SAMPLE_CHARACTERS]
    tokens = len(codec.source(sample, 4 * _SAMPLE_CHARACTERS).ids) * len(text) / max(len(sample), 1)
    count = max(math.ceil(tokens / (_WINDOW_FILL * decoding.input_tokens)), 2)

    def nearest_end(place: float) -> int:
        after = bisect.bisect(ends, place)
        return min(ends[max(after - 1, 0) : after + 1], key=lambda end: abs(end - place), default=0)

    borders = sorted({0, len(text), *(nearest_end(len(text) * part / count) for part in range(1, count))})
    parts = (text[start:end] for start, end in itertools.pairwise(borders))
    return [window for part in parts for window in windows_of(part, codec, decoding)]
