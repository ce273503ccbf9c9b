"""Choose the sentences of a document that best match its reference: the greedy extractive oracle."""

import bisect
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from gapsum.text.rouge import replace_sentence_marks
from gapsum.text.rouge_words import choose_word_splitter

_Counts = dict[Hashable, int]


class _NgramMatches:
    """Counts the reference's n-grams in a growing summary, each at most as often as the reference has it."""

    def __init__(self, reference: Iterable[Hashable]) -> None:
        # A count is below zero where the summary has an n-gram more often than the reference.
        self._missing = Counter(reference)
        self.reference_count = self._missing.total()
        self._hits = 0

    def count_shared(self, ngrams: Iterable[Hashable]) -> _Counts:
        """Count those of `ngrams` that the reference has."""
        counts: _Counts = {}
        for ngram in filter(self._missing.__contains__, ngrams):
            counts[ngram] = counts.get(ngram, 0) + 1
        return counts

    def apply_changes(self, counts: _Counts, changes: Iterable[tuple[Hashable, int]]) -> _Counts:
        """Return `counts` with the changes to the reference's n-grams added. The argument is not modified."""
        for ngram, change in changes:
            if ngram in self._missing:
                counts = counts | {ngram: counts.get(ngram, 0) + change}
        return counts

    def hits_with(self, counts: _Counts) -> int:
        """Return the number of matches that the summary would have if `counts` were added."""
        hits = self._hits
        for ngram, count in counts.items():
            missing = self._missing[ngram]
            hits += max(missing, 0) - max(missing - count, 0)
        return hits

    def add(self, counts: _Counts) -> None:
        """Add n-grams to the summary."""
        self._hits = self.hits_with(counts)
        self._missing.subtract(counts)


class _SharedNgrams(NamedTuple):
    """Holds the counts of the reference's n-grams that one sentence would add to the summary."""

    unigrams: _Counts
    bigrams: _Counts


def oracle(sentences: Sequence[str], reference: str, max_sentences: int, language: str = "en") -> list[int]:
    """Return the indices of the chosen sentences in ascending order, or [] if none shares a word with the reference.

    Up to `max_sentences` times, add the sentence that most raises ROUGE-1 F1 + ROUGE-2 F1, where

        F1 = 2 * hits / (n-grams of the summary + n-grams of the reference)

    The summary is the chosen sentences in document order, so bigrams run across their ends. Scores are compared
    exactly, and on a tie the earlier sentence wins.
    """
    reference = replace_sentence_marks(reference)
    tokenize = choose_word_splitter([reference, *sentences], language)
    return _choose_greedily([tokenize(sentence) for sentence in sentences], tokenize(reference), max_sentences)


def _choose_greedily(sentences: list[list[str]], reference: list[str], max_sentences: int) -> list[int]:
    """Run the oracle's search on tokenized texts."""
    unigrams = _NgramMatches(reference)
    bigrams = _NgramMatches(pairwise(reference))
    candidates = {}
    for index, words in enumerate(sentences):
        # A sentence that shares no word with the reference can only lower the score.
        if shared_words := unigrams.count_shared(words):
            candidates[index] = _SharedNgrams(shared_words, bigrams.count_shared(pairwise(words)))

    chosen: list[int] = []
    summary_length = 0
    # Half the score, hits_1 / total_1 + hits_2 / total_2, is kept as a fraction of integers so that ties are exact.
    best_numerator, best_denominator = 0, 1
    while len(chosen) < max_sentences:
        best_index = None
        for index, shared in candidates.items():
            new_bigrams = bigrams.apply_changes(shared.bigrams, _boundary_changes(sentences, chosen, index))
            length = summary_length + len(sentences[index])
            unigram_total = length + unigrams.reference_count
            bigram_total = max(length - 1 + bigrams.reference_count, 1)
            unigram_hits = unigrams.hits_with(shared.unigrams)
            bigram_hits = bigrams.hits_with(new_bigrams)
            numerator = unigram_hits * bigram_total + bigram_hits * unigram_total
            denominator = unigram_total * bigram_total
            if numerator * best_denominator > best_numerator * denominator:
                best_index, best_bigrams = index, new_bigrams
                best_numerator, best_denominator = numerator, denominator
        if best_index is None:
            break
        unigrams.add(candidates.pop(best_index).unigrams)
        bigrams.add(best_bigrams)
        summary_length += len(sentences[best_index])
        bisect.insort(chosen, best_index)
    return chosen


def _boundary_changes(sentences: list[list[str]], chosen: list[int], index: int) -> list[tuple[Hashable, int]]:
    """Return the bigrams across sentence ends that are gained (1) and lost (-1) when a sentence joins the summary."""
    position = bisect.bisect(chosen, index)
    word_before = sentences[chosen[position - 1]][-1] if position > 0 else None
    word_after = sentences[chosen[position]][0] if position < len(chosen) else None
    words = sentences[index]
    return [((word_before, words[0]), 1), ((words[-1], word_after), 1), ((word_before, word_after), -1)]
