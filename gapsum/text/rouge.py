"""Computes ROUGE-1, -2, -L and -Lsum, with the same counts as the package rouge-score."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import NamedTuple, TypeVar

from gapsum.runtime.errors import GapsumError
from gapsum.text.rouge_words import choose_word_splitter
from gapsum.text.sentences import split_sentences

T = TypeVar("T")

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


class Score(NamedTuple):
    """Holds precision, recall and F1, each from 0 to 1."""

    precision: float
    recall: float
    f1: float


def replace_sentence_marks(summary: str) -> str:
    """Replace by line breaks the marks that PreSumm (`<q>`) and PEGASUS (`<n>`) write between sentences."""
    return summary.replace("<q>", "\n").replace("<n>", "\n")


def split_summary(text: str, language: str = "en") -> list[str]:
    """Return the lines of a text that has several, and otherwise its sentences."""
    text = replace_sentence_marks(text).strip()
    if "\n" in text:
        return [line for line in text.split("\n") if line.strip()]
    return split_sentences(text, language)


def rouge(
    prediction: Sequence[str], references: Sequence[Sequence[str]], language: str = "en", *, limited: bool = False
) -> list[Score]:
    """Return a score for each of `ROUGE_TYPES`, against the reference with the highest F1 of that kind.

    Each text is a list of sentences. With `limited`, the prediction is cut to each reference's number of words, and the
    highest recall decides.
    """
    tokenize = choose_word_splitter(chain(prediction, *references), language)
    prediction_words = [tokenize(sentence) for sentence in prediction]
    by_reference = []
    for reference in references:
        reference_words = [tokenize(sentence) for sentence in reference]
        scored_words = prediction_words
        if limited:
            scored_words = _truncate(prediction_words, sum(map(len, reference_words)))
        by_reference.append(_score_all_kinds(scored_words, reference_words))
    if len(by_reference) == 1:
        return by_reference[0]
    deciding_measure = attrgetter("recall" if limited else "f1")
    return [max(scores, key=deciding_measure) for scores in zip(*by_reference, strict=True)]


def rouge_f1(prediction: str, references: Sequence[str], language: str = "en") -> dict[str, float]:
    """Return one prediction's F1 for each kind of ROUGE, from 0 to 100, against the best of its references."""
    if isinstance(references, str):
        references = [references]
    if not references:
        raise GapsumError("ROUGE needs at least one reference.")
    reference_sentences = [split_summary(reference, language) for reference in references]
    scores = rouge(split_summary(prediction, language), reference_sentences, language)
    return {kind: 100 * score.f1 for kind, score in zip(ROUGE_TYPES, scores, strict=True)}


def _truncate(sentences: list[list[str]], length: int) -> list[list[str]]:
    """Return the sentences, cut to `length` words in all."""
    kept = []
    for sentence in sentences:
        kept.append(sentence[:length])
        length -= len(kept[-1])
    return kept


def _score_all_kinds(prediction: list[list[str]], reference: list[list[str]]) -> list[Score]:
    """Return a score for each of `ROUGE_TYPES`. Both texts are given as the words of each sentence."""
    prediction_words, reference_words = list(chain(*prediction)), list(chain(*reference))
    prediction_counts = Counter(prediction_words)
    unigram_hits = _overlap(prediction_counts, reference_words)
    if unigram_hits > 1:
        bigram_hits = _overlap(Counter(pairwise(prediction_words)), pairwise(reference_words))
        lcs_hits = _lcs_length(prediction_words, reference_words)
    else:
        bigram_hits, lcs_hits = 0, unigram_hits
    if len(prediction) == len(reference) == 1:
        union_lcs_hits = lcs_hits
    else:
        union_lcs_hits = _overlap(prediction_counts, _union_lcs(prediction, reference))
    prediction_length, reference_length = len(prediction_words), len(reference_words)
    return [
        _score(unigram_hits, prediction_length, reference_length),
        _score(bigram_hits, prediction_length - 1, reference_length - 1),
        _score(lcs_hits, prediction_length, reference_length),
        _score(union_lcs_hits, prediction_length, reference_length),
    ]


def _score(hits: int, prediction_length: int, reference_length: int) -> Score:
    """Return precision, recall and F1 from the number of hits and the lengths of both texts."""
    if not hits:
        return Score(0.0, 0.0, 0.0)
    precision, recall = hits / prediction_length, hits / reference_length
    return Score(precision, recall, 2 * precision * recall / (precision + recall))


def _overlap(counts: Mapping[T, int], items: Iterable[T]) -> int:
    """Return the size of the multiset intersection of `counts` and `items`."""
    remaining, hits = dict(counts), 0
    for item in items:
        if remaining.get(item):
            remaining[item] -= 1
            hits += 1
    return hits


def _position_masks(words: list[str]) -> dict[str, int]:
    """Return for each word a number whose bit j is set if words[j] is that word."""
    position_masks: dict[str, int] = {}
    for position, word in enumerate(words):
        position_masks[word] = position_masks.get(word, 0) | 1 << position
    return position_masks


def _lcs_length(first: list[str], second: list[str]) -> int:
    """Return the length of the longest common subsequence (LCS), by a bit-parallel algorithm.

    One integer holds a row of the usual table. Its bit j is clear where the table rises from column j to j + 1. With M
    the position mask of the next word and U = row & M, the next row is (row + U) | (row - U).
    """
    shorter, longer = sorted((first, second), key=len)
    row = full = (1 << len(shorter)) - 1
    for matches in filter(None, map(_position_masks(shorter).get, longer)):
        taken = row & matches
        row = ((row + taken) | (row - taken)) & full
    return len(shorter) - row.bit_count()


def _union_lcs(prediction: list[list[str]], reference: list[list[str]]) -> list[str]:
    """Return the reference's words that are in the LCS of their sentence with any predicted sentence."""
    predicted = [(_position_masks(sentence), len(sentence)) for sentence in prediction]
    union_words = []
    for sentence in reference:
        positions: set[int] = set()
        for position_masks, length in predicted:
            positions.update(_lcs_positions(sentence, position_masks, length))
        union_words += [sentence[position] for position in positions]
    return union_words


def _lcs_positions(reference_words: list[str], position_masks: dict[str, int], length: int) -> list[int]:
    """Return the positions in a reference's sentence of its LCS with a predicted sentence of `length` words.

    Of equally long subsequences this finds the same as rouge-score, since the union depends on that choice. It walks
    back from the ends, takes every match that it meets, and on a tie skips the reference's word.
    """
    row = columns = (1 << length) - 1
    # The forward pass keeps the table's rows for the words that match anywhere.
    steps = []
    for position, word in enumerate(reference_words):
        matches = position_masks.get(word)
        if matches:
            taken, row_above = row & matches, row
            row = ((row + taken) | (row - taken)) & columns
            steps.append((position, matches, row_above, row))
    positions = []
    for position, matches, row_above, row in reversed(steps):
        matches &= columns  # These are the columns that the walk has not yet passed.
        # The word is taken if it matches in the walk's column, or if the subsequence would be shorter without it.
        if matches and (matches > columns >> 1 or (row & columns).bit_count() < (row_above & columns).bit_count()):
            positions.append(position)
            columns = (1 << (matches.bit_length() - 1)) - 1
    return positions
