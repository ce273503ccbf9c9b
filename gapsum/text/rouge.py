"""ROUGE-1, -2, -L and -Lsum, with the counts of rouge-score."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

from gapsum.text.rouge_words import choose_word_splitter
from gapsum.text.sentences import split_sentences

T = TypeVar("T")

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")


class Score(NamedTuple):
    """Each from 0 to 1."""

    precision: float
    recall: float
    f1: float


def with_line_breaks(summary: str) -> str:
    """PreSumm writes `<q>` between sentences, and PEGASUS `<n>`."""
    return summary.replace("<q>", "\n").replace("<n>", "\n")


def sentences_of(text: str, language: str = "en") -> list[str]:
    """The lines of a text that has several, and otherwise its sentences."""
    text = with_line_breaks(text).strip()
    return [line for line in text.split("\n") if line.strip()] if "\n" in text else split_sentences(text, language)


def rouge(
    prediction: Sequence[str], references: Sequence[Sequence[str]], language: str = "en", *, limited: bool = False
) -> list[Score]:
    """A score for each of KINDS, against the reference with the highest F1 of that kind. Texts are lists of sentences.

    With `limited`, the prediction is cut to each reference's number of words, and the highest recall decides.
    """
    tokenize = choose_word_splitter(chain(prediction, *references), language)
    predicted = [tokenize(sentence) for sentence in prediction]
    by_reference = []
    for reference in references:
        wanted = [tokenize(sentence) for sentence in reference]
        by_reference.append(_scores(_cut(predicted, sum(map(len, wanted))) if limited else predicted, wanted))
    if len(by_reference) == 1:
        return by_reference[0]
    return [max(scores, key=lambda s: s.recall if limited else s.f1) for scores in zip(*by_reference, strict=True)]


def _cut(sentences: list[list[str]], length: int) -> list[list[str]]:
    kept = []
    for sentence in sentences:
        kept.append(sentence[:length])
        length -= len(kept[-1])
    return kept


def _scores(prediction: list[list[str]], reference: list[list[str]]) -> list[Score]:
    predicted, wanted = list(chain(*prediction)), list(chain(*reference))
    counts = Counter(predicted)
    unigrams = _overlap(counts, wanted)
    bigrams = _overlap(Counter(pairwise(predicted)), pairwise(wanted)) if unigrams > 1 else 0
    common = _lcs_length(predicted, wanted) if unigrams > 1 else unigrams
    one_each = len(prediction) == len(reference) == 1
    united = common if one_each else _overlap(counts, _union_lcs(prediction, reference))
    return [
        _score(unigrams, len(predicted), len(wanted)),
        _score(bigrams, len(predicted) - 1, len(wanted) - 1),
        _score(common, len(predicted), len(wanted)),
        _score(united, len(predicted), len(wanted)),
    ]


def _score(hits: int, predicted: int, wanted: int) -> Score:
    """P = hits / predicted, R = hits / wanted, F1 = 2PR / (P + R)."""
    if not hits:
        return Score(0.0, 0.0, 0.0)
    precision, recall = hits / predicted, hits / wanted
    return Score(precision, recall, 2 * precision * recall / (precision + recall))


def _overlap(counts: Mapping[T, int], items: Iterable[T]) -> int:
    """The sum over all items of the lesser of their two counts."""
    left, hits = dict(counts), 0
    for item in items:
        if left.get(item):
            left[item] -= 1
            hits += 1
    return hits


def _places(words: list[str]) -> dict[str, int]:
    """For each word, a number whose bit j is set where words[j] is that word."""
    places: dict[str, int] = {}
    for position, word in enumerate(words):
        places[word] = places.get(word, 0) | 1 << position
    return places


def _lcs_length(first: list[str], second: list[str]) -> int:
    """The length of the longest common subsequence, with a row of the usual table in one integer.

    Bit j of a row is clear where the table rises from column j to j + 1. With M the places of the next word and
    U = row & M, the next row is (row + U) | (row - U).
    """
    shorter, longer = sorted((first, second), key=len)
    row = full = (1 << len(shorter)) - 1
    for matches in filter(None, map(_places(shorter).get, longer)):
        taken = row & matches
        row = ((row + taken) | (row - taken)) & full
    return len(shorter) - row.bit_count()


def _union_lcs(prediction: list[list[str]], reference: list[list[str]]) -> list[str]:
    """The words of the reference that are in their sentence's longest common subsequence with a predicted sentence."""
    predicted = [(_places(sentence), len(sentence)) for sentence in prediction]
    united = []
    for sentence in reference:
        positions: set[int] = set()
        for places, length in predicted:
            positions.update(_lcs_positions(sentence, places, length))
        united += [sentence[position] for position in positions]
    return united


def _lcs_positions(wanted: list[str], places: dict[str, int], length: int) -> list[int]:
    """Of equally long subsequences, the one that rouge-score finds; the union depends on that choice.

    It walks back from the ends, takes every match that it meets, and on a tie passes over the reference's word.
    """
    row = columns = (1 << length) - 1
    steps = []
    for position, word in enumerate(wanted):
        if matches := places.get(word):
            taken, above = row & matches, row
            row = ((row + taken) | (row - taken)) & columns
            steps.append((position, matches, above, row))
    positions = []
    for position, matches, above, row in reversed(steps):
        matches &= columns  # The columns that the walk has not yet passed.
        if matches and (matches > columns >> 1 or (row & columns).bit_count() < (above & columns).bit_count()):
            positions.append(position)
            columns = (1 << (matches.bit_length() - 1)) - 1
    return positions
