"""Fits a document that is too long into a model's window: by choosing sentences, or by dividing it. Needs no torch.

Where sentences are chosen, the leading ones get half of the window, since news and mail put their point first. The
other half goes to the sentences, from anywhere in the document, that best cover the document's recurring words.
"""

import bisect
import heapq
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from gapsum.model.search.decoding import Decoding
from gapsum.text.sentences import spaced_sentences
from gapsum.text.words import words
from tokenizer.model_tokenizer import ModelTokenizer

# What a model reads of a document that overflows its window: chosen sentences, the beginning, or windows' summaries.
LongDocuments = Literal["select", "cut", "two-stage"]
CountTokens = Callable[[str], int]

_LEAD_SHARE = 0.5
# A word's weight is multiplied by this whenever a chosen sentence has the word.
_COVERED_WORD_DECAY = 0.5
# Added to a sentence's length, so that a heading of two frequent words does not beat a whole sentence.
_LENGTH_SMOOTHING_WORDS = 6
# The window counts as full once so many sentences were too long for the room that is left.
_MAX_SKIPPED_SENTENCES = 16
# A sentence of up to this many tokens stays whole in a small window too, if it takes no more than half.
_LONG_SENTENCE_TOKENS = 64

# A document's tokens are estimated from so many of its characters.
_SAMPLE_CHARACTERS = 50_000
# Sentence ends seldom fall at equal distances, so windows are planned to be only this full.
_WINDOW_FILL = 0.9


# Choosing sentences


def select_text(document: str, room: int, count_tokens: CountTokens, language: str) -> str:
    """Return the chosen sentences in the document's order, in at most `room` tokens, or "" if none fits."""
    sentences = spaced_sentences(document, language)
    pieces = [piece for sentence in sentences for piece in _split_long_sentence(sentence, room, count_tokens)]
    chosen = choose_sentences(pieces, room, count_tokens, language)
    while chosen:
        text = "".join(pieces[index] for index in sorted(chosen)).rstrip()
        if count_tokens(text) <= room:
            return text
        chosen.pop()  # Joined sentences can have more tokens than their sum, as when line breaks are tokens.
    return ""


def choose_sentences(sentences: Sequence[str], room: int, count_tokens: CountTokens, language: str) -> list[int]:
    """Return the indices of the sentences that fill `room` tokens, in the order in which they were chosen."""
    coverage = _Coverage(sentences, language)
    chosen: list[int] = []
    used = 0

    def take_if_it_fits(index: int) -> bool:
        nonlocal used
        tokens = count_tokens(sentences[index])
        if used + tokens > room:
            return False
        used += tokens
        chosen.append(index)
        coverage.mark_as_covered(index)
        return True

    for index in range(len(sentences)):
        if used >= _LEAD_SHARE * room or not take_if_it_fits(index):
            break
    skipped = 0
    for index in coverage.best_first(range(len(chosen), len(sentences))):
        if not take_if_it_fits(index):
            skipped += 1
        if skipped == _MAX_SKIPPED_SENTENCES:
            break
    return chosen


class _Coverage:
    """Rates sentences by the weight of their words, and lowers the weight of words that are covered.

    A word that occurs in k of n sentences weighs √(k - 1) · ln(n / k). A word that occurs once is no topic, and one
    that occurs everywhere is a function word, so no language needs a list of stop words.
    """

    def __init__(self, sentences: Sequence[str], language: str) -> None:
        sentence_words = [words(sentence, language) for sentence in sentences]
        self._lengths = [len(word_list) + _LENGTH_SMOOTHING_WORDS for word_list in sentence_words]
        self._distinct_words = [tuple(dict.fromkeys(word_list)) for word_list in sentence_words]
        counts = Counter(word for distinct in self._distinct_words for word in distinct)
        self._weights = {
            word: math.sqrt(count - 1) * math.log(len(sentences) / count) for word, count in counts.items()
        }

    def mark_as_covered(self, index: int) -> None:
        """Lower the weights of the words in a sentence that has been chosen."""
        for word in self._distinct_words[index]:
            self._weights[word] *= _COVERED_WORD_DECAY

    def best_first(self, indices: range) -> Iterator[int]:
        """Yield the best of the remaining sentences each time, under the weights of that moment.

        Weights only fall, so a sentence needs a new rating only when it comes to the top of the heap.
        """
        heap = [(-self._gain(index), index) for index in indices]
        heapq.heapify(heap)
        while heap:
            stored_priority, index = heap[0]
            priority = -self._gain(index)
            if priority == stored_priority:
                heapq.heappop(heap)
                yield index
            else:
                heapq.heapreplace(heap, (priority, index))

    def _gain(self, index: int) -> float:
        """Return the weight of a sentence's distinct words, divided by its length."""
        return sum(self._weights[word] for word in self._distinct_words[index]) / self._lengths[index]


def _split_long_sentence(sentence: str, room: int, count_tokens: CountTokens) -> list[str]:
    """Divide a sentence that would crowd out the others, as a transcript's turn without full stops does."""
    max_tokens = max(room // 4, min(_LONG_SENTENCE_TOKENS, room // 2))
    # Counting every sentence's tokens would be slow, and at two characters a token this one fits.
    if len(sentence) <= 2 * max_tokens or count_tokens(sentence) <= max_tokens:
        return [sentence]
    characters = max(room // 3, 1)  # A piece then fits even where each character takes three tokens.
    return re.findall(rf".{{1,{characters}}}(?:\s+|\Z)|.{{{characters}}}", sentence, re.DOTALL)


# Dividing into windows


def split_into_windows(text: str, tokenizer: ModelTokenizer, decoding: Decoding) -> list[str]:
    """Divide a text into parts of about equal length that each fit the model's window."""
    if len(text) < 2 or not tokenizer.encode_document(text, decoding).cut:
        return [text]
    sentences = spaced_sentences(text.strip(), decoding.language)
    text = "".join(sentences)  # The sentences have their wrapped lines joined, so offsets must refer to this text.
    split_points = _split_points(sentences)

    sample = text[:_SAMPLE_CHARACTERS]
    sample_tokens = len(tokenizer.encode_source(sample, 4 * _SAMPLE_CHARACTERS).ids)
    estimated_tokens = sample_tokens * len(text) / max(len(sample), 1)
    window_count = max(math.ceil(estimated_tokens / (_WINDOW_FILL * decoding.input_tokens)), 2)

    borders = {0, len(text)}
    for window in range(1, window_count):
        borders.add(_nearest(split_points, len(text) * window / window_count))
    windows = []
    for start, end in itertools.pairwise(sorted(borders)):
        windows += split_into_windows(text[start:end], tokenizer, decoding)  # The estimate may have been too low.
    return windows


def _split_points(sentences: Sequence[str]) -> Sequence[int]:
    """Return the offsets at which a text may be split: between sentences, or else words, or else characters."""
    text = "".join(sentences)
    pieces = sentences if len(sentences) > 1 else re.findall(r"\S+\s*", text)
    if len(pieces) < 2:
        return range(1, len(text))
    return list(itertools.accumulate(len(piece) for piece in pieces[:-1]))


def _nearest(sorted_offsets: Sequence[int], target: float) -> int:
    """Return the offset that is nearest to `target`, or 0 if there is none."""
    after = bisect.bisect(sorted_offsets, target)
    neighbours = sorted_offsets[max(after - 1, 0) : after + 1]
    return min(neighbours, key=lambda offset: abs(offset - target), default=0)
