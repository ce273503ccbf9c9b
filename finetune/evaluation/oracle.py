"""The greedy extractive oracle."""

import bisect
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

from gapsum.text.rouge import with_line_breaks
from gapsum.text.rouge_words import tokenizer_for


class _Overlap:
    """The clipped count of a reference's n-grams in a growing summary."""

    def __init__(self, reference: Iterable[Hashable]) -> None:
        self._missing = Counter(reference)  # Below zero where the summary has more than the reference.
        self.wanted = self._missing.total()
        self._hits = 0

    def known(self, grams: Iterable[Hashable]) -> dict[Hashable, int]:
        counts: dict[Hashable, int] = {}
        for gram in filter(self._missing.__contains__, grams):
            counts[gram] = counts.get(gram, 0) + 1
        return counts

    def changed(self, counts: dict[Hashable, int], changes: Iterable[tuple[Hashable, int]]) -> dict[Hashable, int]:
        for gram, change in changes:
            if gram in self._missing:
                counts = counts | {gram: counts.get(gram, 0) + change}
        return counts

    def hits_with(self, counts: dict[Hashable, int]) -> int:
        hits = self._hits
        for gram, count in counts.items():
            missing = self._missing[gram]
            hits += max(missing, 0) - max(missing - count, 0)
        return hits

    def add(self, counts: dict[Hashable, int]) -> None:
        self._hits = self.hits_with(counts)
        self._missing.subtract(counts)


def oracle(sentences: Sequence[str], reference: str, most: int, language: str = "en") -> list[int]:
    """The numbers of the chosen sentences, ascending. None is chosen if none shares a word with the reference.

    Up to `most` times, add the sentence that most raises ROUGE-1 F1 + ROUGE-2 F1, where F1 = 2 * hits / (n-grams of
    the summary + n-grams of the reference). The summary is the chosen sentences in document order, so bigrams run
    across their ends. Scores are compared exactly, and on a tie the earlier sentence wins.
    """
    reference = with_line_breaks(reference)
    tokenize = tokenizer_for([reference, *sentences], language)
    wanted, words = tokenize(reference), [tokenize(sentence) for sentence in sentences]
    unigrams, bigrams = _Overlap(wanted), _Overlap(pairwise(wanted))
    # A sentence that shares no word with the reference can only lower the score.
    candidates = {
        number: (shared, bigrams.known(pairwise(sentence)))
        for number, sentence in enumerate(words)
        if (shared := unigrams.known(sentence))
    }
    chosen: list[int] = []
    length, best_numerator, best_denominator = 0, 0, 1
    while len(chosen) < most:
        best = None
        for number, (shared, inner) in candidates.items():
            pairs = bigrams.changed(inner, _joints(words, chosen, number))
            size = length + len(words[number])
            total_1, total_2 = size + unigrams.wanted, max(size - 1 + bigrams.wanted, 1)
            numerator = unigrams.hits_with(shared) * total_2 + bigrams.hits_with(pairs) * total_1
            if numerator * best_denominator > best_numerator * total_1 * total_2:
                best, best_numerator, best_denominator = (number, pairs), numerator, total_1 * total_2
        if best is None:
            break
        number, pairs = best
        unigrams.add(candidates.pop(number)[0])
        bigrams.add(pairs)
        length += len(words[number])
        bisect.insort(chosen, number)
    return chosen


def _joints(words: list[list[str]], chosen: list[int], number: int) -> list[tuple[Hashable, int]]:
    """The bigrams across sentence ends that come (1) and go (-1) when a sentence is put among the chosen."""
    place = bisect.bisect(chosen, number)
    before = words[chosen[place - 1]][-1] if place else None
    after = words[chosen[place]][0] if place < len(chosen) else None
    return [((before, words[number][0]), 1), ((words[number][-1], after), 1), ((before, after), -1)]
