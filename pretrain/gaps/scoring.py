"""Computes the ROUGE-1 priorities of sentences, for the four scored strategies.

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

_END, _DROPPED = -1, -2  # These stand for the end of a text and for a stop word, in place of a word's number.


def bounds_of(lengths: Iterable[int]) -> Bounds:
    """Return the bounds of consecutive items that have these lengths."""
    return np.cumsum(np.fromiter(itertools.chain([0], lengths), np.int64))


class WordNumbers:
    """Numbers the ROUGE words from 0, in the order in which they are met."""

    def __init__(self, drop_stop_words: bool, language: str = "en") -> None:
        self._language = language
        # A word that is not yet in the dictionary gets the next number when it is looked up.
        self._numbers: dict[str, int] = defaultdict(itertools.count().__next__, {TEXT_END: _END})
        if drop_stop_words:
            self._numbers |= dict.fromkeys(STOP_WORDS, _DROPPED)
        self._reserved_count = len(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers) - self._reserved_count

    def number_words(self, texts: Iterable[str]) -> tuple[Int32s, Bounds]:
        """Return the numbers of the words of all texts, and each text's bounds among them."""
        numbers = np.fromiter(map(self._numbers.__getitem__, words_of_all(texts, self._language)), np.int32)
        kept = numbers >= 0
        text_ends = np.cumsum(kept, dtype=np.int64)[numbers == _END]
        return numbers[kept], np.append(0, text_ends)


def score_sentences(
    sentences: Sequence[str], strategy: str, drop_stop_words: bool = False, language: str = "en"
) -> NDArray[np.float64]:
    """Return the priorities of one document's sentences, which mean the same as `Example.priorities`."""
    numbers = WordNumbers(drop_stop_words, language)
    word_ids, sentence_bounds = numbers.number_words(sentences)
    one_window = bounds_of([len(sentences)])
    return score_windows(word_ids, sentence_bounds, one_window, len(numbers), [strategy])[strategy]


def score_windows(
    word_ids: Int32s, sentence_bounds: Bounds, window_bounds: Bounds, vocabulary_size: int, strategies: Sequence[str]
) -> dict[str, NDArray[np.float64]]:
    """Return the priorities of all sentences under each strategy. Each window is scored on its own.

    Sentence bounds count words, and window bounds count sentences. All word ids are below `vocabulary_size`.
    """
    terms, counts, term_bounds, totals, window_sizes = _count_terms(
        word_ids, sentence_bounds, window_bounds, vocabulary_size
    )
    _drop_unshared_terms(terms, counts, term_bounds, totals)
    priorities = {}
    for strategy in strategies:
        sequential, unique = strategy.startswith("seq"), strategy.endswith("uniq")
        priorities[strategy] = _score(
            terms, counts, term_bounds, totals, window_sizes, window_bounds, sequential, unique
        )
    return priorities


@compiled
def _count_terms(
    word_ids: Int32s, sentence_bounds: Bounds, window_bounds: Bounds, vocabulary_size: int
) -> tuple[_Unsigned, Int32s, _Unsigned, Int32s, NDArray[np.int64]]:
    """Turn sentences into bags of terms, where a term is one distinct word of one window.

    Returns the bags (terms, their counts, each sentence's bounds among them), T for each term, and (N, V) for each
    window.
    """
    # With unsigned numbers, numba need not test for a negative index.
    terms = np.empty(len(word_ids), np.uint32)
    counts = np.zeros(len(word_ids), np.int32)
    totals = np.zeros(len(word_ids) + 1, np.int32)
    # A slot is an index into `terms` and `counts`. This holds for each term 1 + the last slot that it was given.
    slot_after = np.zeros(len(word_ids) + 1, np.uint32)
    term_bounds = np.zeros(len(sentence_bounds), np.uint32)
    window_sizes = np.empty((len(window_bounds) - 1, 2), np.int64)
    # This holds for each word its latest term, which may be of an earlier window. Terms count from 1.
    latest_term = np.zeros(vocabulary_size, np.uint32)
    term_count = slot_count = 0
    for window in range(len(window_sizes)):
        earlier_terms = term_count
        for sentence in range(window_bounds[window], window_bounds[window + 1]):
            earlier_slots = slot_count
            # The processor cannot predict whether a word is new, so this loop is written without branches.
            for word in word_ids[sentence_bounds[sentence] : sentence_bounds[sentence + 1]]:
                # The word gets a new term if this window has not had it yet.
                is_new = latest_term[np.uint32(word)] <= earlier_terms
                term_count += is_new
                term = latest_term[np.uint32(word)] = np.uint32(term_count) if is_new else latest_term[np.uint32(word)]
                totals[term] += 1
                # The term gets a new slot if this sentence has not had it yet.
                is_first = slot_after[term] <= earlier_slots
                slot_count += is_first
                slot_after[term] = np.uint32(slot_count) if is_first else slot_after[term]
                slot = np.uint32(slot_after[term] - 1)
                terms[slot] = term
                counts[slot] += 1
            term_bounds[sentence + 1] = slot_count
        window_sizes[window, 0] = sentence_bounds[window_bounds[window + 1]] - sentence_bounds[window_bounds[window]]
        window_sizes[window, 1] = term_count - earlier_terms
    return terms, counts, term_bounds, totals[: term_count + 1], window_sizes


@compiled
def _drop_unshared_terms(terms: _Unsigned, counts: Int32s, term_bounds: _Unsigned, totals: Int32s) -> None:
    """Take out of the bags, in place, each term that only one sentence has. It is in no overlap."""
    kept = start = np.uint32(0)
    for sentence in range(1, len(term_bounds)):
        for slot in range(start, term_bounds[sentence]):
            term, count = terms[slot], counts[slot]
            terms[kept], counts[kept] = term, count
            kept = np.uint32(kept + (count < totals[term]))
        start, term_bounds[sentence] = term_bounds[sentence], kept


@compiled
def _score(
    terms: _Unsigned,
    counts: Int32s,
    term_bounds: _Unsigned,
    totals: Int32s,
    window_sizes: NDArray[np.int64],
    window_bounds: Bounds,
    sequential: bool,
    unique: bool,
) -> NDArray[np.float64]:
    """Return each sentence's priority, from the results of `_count_terms`.

    An independent strategy gives each sentence its own F1. A sequential strategy chooses greedily the sentence that
    adds most to the overlap, and gives the first one chosen the highest priority.
    """
    sentences = len(term_bounds) - 1
    priorities = np.zeros(sentences)
    chosen = np.zeros(len(totals), np.int32)  # This holds c for each term.
    heap = np.empty(sentences, np.int64)
    max_overlap = 1 if unique else 1 << 31

    def gain(sentence: int) -> int:
        """Return by how much the overlap grows if `sentence` is chosen next."""
        growth = 0
        for slot in range(term_bounds[sentence], term_bounds[sentence + 1]):
            total, before = totals[terms[slot]], chosen[terms[slot]]
            after = before + counts[slot]
            growth += min(after, total - after, max_overlap) - min(before, total - before, max_overlap)
        return growth

    for window in range(len(window_sizes)):
        first, last = window_bounds[window], window_bounds[window + 1]
        if not sequential:
            for sentence in range(first, last):
                overlap = gain(sentence)
                if overlap:
                    word_count, distinct_words = window_sizes[window, 0], window_sizes[window, 1]
                    denominator = distinct_words + overlap if unique else word_count
                    priorities[sentence] = 2 * overlap / denominator
            continue
        # A word's overlap is concave in c, so gains never rise, and an old gain is an upper bound. Hence the top of
        # the heap is the best sentence as soon as its gain proves current; the others need not be looked at.
        # A key holds the gain above the sentence's number, so that the later sentence wins a tie.
        heap_size = last - first
        for index in range(heap_size - 1, -1, -1):
            _sift_down(heap, heap_size, index, (gain(first + index) << 32) + first + index)
        while heap_size:
            sentence = heap[0] & 0xFFFFFFFF
            key = (gain(sentence) << 32) + sentence
            if key == heap[0]:  # The gain is current, so this sentence is chosen and leaves the heap.
                for slot in range(term_bounds[sentence], term_bounds[sentence + 1]):
                    chosen[terms[slot]] += counts[slot]
                priorities[sentence] = heap_size
                heap_size -= 1
                key = heap[heap_size]
            _sift_down(heap, heap_size, 0, key)
    return priorities


@compiled
def _sift_down(heap: NDArray[np.int64], size: int, index: int, key: int) -> None:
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
