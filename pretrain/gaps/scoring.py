"""ROUGE-1 priorities of sentences, for the four scored strategies.

Let word w stand T times in a window, and c times in the chosen sentences. Its part of the overlap between the chosen
sentences and the rest is min(c, T - c) for `orig`, and min(c, T - c, 1) for `uniq`. With o the sum over all words,

    orig: F1 = 2o / N          N: the window's words
    uniq: F1 = 2o / (V + o)    V: its distinct words, of which the o shared ones count on both sides

N and V do not depend on the choice, so F1 rises with o, and comparing the integers o compares the scores exactly.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gapsum.text.stop_words import STOP_WORDS
from gapsum.text.words import TEXT_END, words_of_all
from pretrain.gaps.compiled import compiled

Bounds = NDArray[np.int64]  # Item i runs from bounds[i] up to bounds[i + 1].
Int32s = NDArray[np.int32]
_Unsigned = NDArray[np.uint32]

_END, _DROPPED = -1, -2  # In the place of a word's number.


def bounds_of(lengths: Iterable[int]) -> Bounds:
    return np.cumsum(np.fromiter(itertools.chain([0], lengths), np.int64))


class WordNumbers:
    """Numbers the ROUGE words from 0, in the order in which they are met."""

    def __init__(self, drop_stop_words: bool) -> None:
        self._numbers: dict[str, int] = defaultdict(itertools.count().__next__, {TEXT_END: _END})
        if drop_stop_words:
            self._numbers |= dict.fromkeys(STOP_WORDS, _DROPPED)
        self._unnumbered = len(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers) - self._unnumbered

    def of(self, texts: Iterable[str]) -> tuple[Int32s, Bounds]:
        """Return the numbers of the words of all texts, and each text's bounds among them."""
        numbers = np.fromiter(map(self._numbers.__getitem__, words_of_all(texts)), np.int32)
        kept = numbers >= 0
        return numbers[kept], np.append(0, np.cumsum(kept, dtype=np.int64)[numbers == _END])


def score_sentences(sentences: Sequence[str], strategy: str, drop_stop_words: bool = False) -> NDArray[np.float64]:
    """The priorities of one document's sentences, as in `Example.priorities`."""
    numbers = WordNumbers(drop_stop_words)
    word_ids, sentence_bounds = numbers.of(sentences)
    return score_windows(word_ids, sentence_bounds, bounds_of([len(sentences)]), len(numbers), [strategy])[strategy]


def score_windows(
    word_ids: Int32s, sentence_bounds: Bounds, window_bounds: Bounds, vocabulary: int, strategies: Sequence[str]
) -> dict[str, NDArray[np.float64]]:
    """Score each window alone. Sentence bounds count words, and window bounds sentences; ids are below `vocabulary`."""
    terms, counts, term_bounds, totals, sizes = _count(word_ids, sentence_bounds, window_bounds, vocabulary)
    return {
        strategy: _score(
            terms, counts, term_bounds, totals, sizes, window_bounds, strategy.startswith("seq"), "uniq" in strategy
        )
        for strategy in strategies
    }


@compiled
def _count(
    word_ids: Int32s, sentence_bounds: Bounds, window_bounds: Bounds, vocabulary: int
) -> tuple[_Unsigned, Int32s, _Unsigned, Int32s, NDArray[np.int64]]:
    """Turn sentences into bags of terms, where a term is one distinct word of one window.

    Returns the bags (terms, their counts, each sentence's bounds among them), T for each term, and (N, V) for each
    window.
    """
    # With unsigned numbers, numba need not test for a negative index.
    terms, counts = np.empty(len(word_ids), np.uint32), np.zeros(len(word_ids), np.int32)
    totals, place_after = np.zeros(len(word_ids) + 1, np.int32), np.zeros(len(word_ids) + 1, np.uint32)
    term_bounds = np.zeros(len(sentence_bounds), np.uint32)
    sizes = np.empty((len(window_bounds) - 1, 2), np.int64)
    latest_term = np.zeros(vocabulary, np.uint32)  # By word. It may be an earlier window's. Terms count from 1.
    term_count = place_count = 0
    for window in range(len(sizes)):
        earlier_terms = term_count
        for sentence in range(window_bounds[window], window_bounds[window + 1]):
            earlier_places = place_count
            # Whether a word is new cannot be predicted, so there are no branches.
            for word in word_ids[sentence_bounds[sentence] : sentence_bounds[sentence + 1]]:
                is_new = latest_term[np.uint32(word)] <= earlier_terms
                term_count += is_new
                term = latest_term[np.uint32(word)] = np.uint32(term_count) if is_new else latest_term[np.uint32(word)]
                totals[term] += 1
                is_first = place_after[term] <= earlier_places
                place_count += is_first
                place_after[term] = np.uint32(place_count) if is_first else place_after[term]
                place = np.uint32(place_after[term] - 1)
                terms[place] = term
                counts[place] += 1
            term_bounds[sentence + 1] = place_count
        sizes[window, 0] = sentence_bounds[window_bounds[window + 1]] - sentence_bounds[window_bounds[window]]
        sizes[window, 1] = term_count - earlier_terms
    return terms, counts, term_bounds, totals[: term_count + 1], sizes


@compiled
def _score(
    terms: _Unsigned,
    counts: Int32s,
    term_bounds: _Unsigned,
    totals: Int32s,
    sizes: NDArray[np.int64],
    window_bounds: Bounds,
    sequential: bool,
    unique: bool,
) -> NDArray[np.float64]:
    sentences = len(term_bounds) - 1
    priorities = np.zeros(sentences)
    chosen = np.zeros(len(totals), np.int32)  # c for each term
    heap = np.empty(sentences, np.int64)
    most = 1 if unique else 1 << 31

    def gain(sentence: int) -> int:
        """By how much the overlap grows if `sentence` is chosen next."""
        growth = 0
        for place in range(term_bounds[sentence], term_bounds[sentence + 1]):
            total, before = totals[terms[place]], chosen[terms[place]]
            after = before + counts[place]
            growth += min(after, total - after, most) - min(before, total - before, most)
        return growth

    for window in range(len(sizes)):
        first, last = window_bounds[window], window_bounds[window + 1]
        if not sequential:
            for sentence in range(first, last):
                overlap = gain(sentence)
                if overlap:
                    priorities[sentence] = 2 * overlap / (sizes[window, 1] + overlap if unique else sizes[window, 0])
            continue
        # A word's overlap is concave in c, so gains never rise, and an old gain is an upper bound. Hence the top of
        # the heap is the best sentence as soon as its gain proves current; the others need not be looked at.
        # A key holds the gain above the sentence's number, so that the later sentence wins a tie.
        left = last - first
        for index in range(left - 1, -1, -1):
            _sink(heap, left, index, (gain(first + index) << 32) + first + index)
        while left:
            sentence = heap[0] & 0xFFFFFFFF
            key = (gain(sentence) << 32) + sentence
            if key == heap[0]:
                for place in range(term_bounds[sentence], term_bounds[sentence + 1]):
                    chosen[terms[place]] += counts[place]
                priorities[sentence] = left
                left -= 1
                key = heap[left]
            _sink(heap, left, 0, key)
    return priorities


@compiled
def _sink(heap: NDArray[np.int64], size: int, index: int, key: int) -> None:
    """Put `key` at `index` of a max-heap, or as far below as it belongs."""
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size and heap[child + 1] > heap[child]:
            child += 1
        if heap[child] <= key:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = key
