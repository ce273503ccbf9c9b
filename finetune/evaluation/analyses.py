"""Describe summaries apart from ROUGE: their length, repetition and copying, and what their documents lack."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from finetune.evaluation.support.mentions import Mentions
from finetune.evaluation.support.settings import SUPPORT_THRESHOLD
from gapsum.text.rouge_words import whole_words


class Measure(NamedTuple):
    """A table shows a measure under this label, with this many decimals."""

    label: str
    decimals: int


# The keys are the measures' names in JSON.
MEASURES = {
    "words": Measure("Words", 1),
    "sentences": Measure("Sentences", 1),
    "repeated_trigrams": Measure("Repeated trigrams, %", 1),
    "novel_1grams": Measure("Novel words, %", 1),
    "novel_2grams": Measure("Novel bigrams, %", 1),
    "novel_3grams": Measure("Novel trigrams, %", 1),
    "novel_4grams": Measure("Novel 4-grams, %", 1),
    "coverage": Measure("Extractive coverage", 2),
    "density": Measure("Extractive density", 2),
    "absent_names": Measure("Names not in the document, %", 1),
    "absent_numbers": Measure("Numbers not in the document, %", 1),
    "support": Measure("Support", 2),
    "unsupported": Measure(f"Support under {SUPPORT_THRESHOLD}, %", 1),
}
_LONGEST_NOVEL_NGRAM = 4


def measure_rows(columns: Sequence[Mapping[str, float]]) -> list[list[str]]:
    """Return a table row for each measure that any column has: its label, and then its value in each column."""
    rows = []
    for name, (label, decimals) in MEASURES.items():
        if any(name in column for column in columns):
            cells = [f"{column[name]:.{decimals}f}" if name in column else "-" for column in columns]
            rows.append([label, *cells])
    return rows


class Analyses:
    """Accumulates the measures of predictions and of their first references. Words are whole and unstemmed."""

    def __init__(self, language: str = "en") -> None:
        self._language = language
        self._document_count = 0
        self._predictions = _RunningMeans()
        self._references = _RunningMeans()

    def add(
        self, prediction: Sequence[str], reference: Sequence[str] | None, document: str, support: float | None = None
    ) -> None:
        """Measure one row. The summaries are lists of sentences, and a document without words counts as missing."""
        prediction_words = whole_words(" ".join(prediction), self._language)
        reference_words = whole_words(" ".join(reference or ()), self._language)
        _add_length_and_repetition(self._predictions, prediction, prediction_words)
        if reference is not None:
            _add_length_and_repetition(self._references, reference, reference_words)
        if support is not None:
            self._predictions.add("support", support)
            self._predictions.add("unsupported", 100 if support < SUPPORT_THRESHOLD else 0)

        mentions = Mentions(document, self._language)
        if not mentions.words:
            return
        self._document_count += 1
        # One pass over the document serves both summaries, since no match runs across the empty word between them.
        copied = copied_lengths([*prediction_words, "", *reference_words], mentions.words)
        separator = len(prediction_words)
        _add_copying(self._predictions, copied[:separator])
        _add_copying(self._references, copied[separator + 1 :])
        _add_absences(self._predictions, prediction, mentions)
        _add_absences(self._references, reference or (), mentions)

    def result(self) -> dict[str, Any]:
        """Return the `analyses` object of `evaluate --json`."""
        return {
            "documents": self._document_count,
            "predictions": self._predictions.means(),
            "references": self._references.means(),
        }


class _RunningMeans:
    """Keeps a sum and a count for each measure."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, name: str, total: float, count: int = 1) -> None:
        """Add `count` observations of a measure, whose sum is `total`."""
        self._sums[name] += total
        self._counts[name] += count

    def means(self) -> dict[str, float]:
        """Return each measure's mean, and leave out the measures that no row defines."""
        return {name: self._sums[name] / self._counts[name] for name in MEASURES if name in self._counts}


def _add_length_and_repetition(means: _RunningMeans, sentences: Sequence[str], words: list[str]) -> None:
    """Add a summary's length, and the share of its trigrams that repeat an earlier one."""
    means.add("words", len(words))
    means.add("sentences", len(sentences))
    trigram_count = len(words) - 2
    if trigram_count > 0:
        distinct_trigrams = set(zip(words, words[1:], words[2:], strict=False))
        means.add("repeated_trigrams", 100 * (1 - len(distinct_trigrams) / trigram_count))


def _add_copying(means: _RunningMeans, copied: list[int]) -> None:
    """Add a summary's novel n-grams, coverage and density, given its `copied_lengths`.

    Coverage is sum(|f|) / words and density is sum(|f|^2) / words, over the fragments f (Grusky et al., 2018).
    From the summary's first word on, a fragment is the longest run of words that is also in the document.
    """
    word_count = len(copied)
    if word_count == 0:
        return

    shorter_than_n = 0
    for n in range(1, min(_LONGEST_NOVEL_NGRAM, word_count) + 1):
        shorter_than_n += copied.count(n - 1)
        # No n-gram begins at the last n - 1 positions, but their copied lengths are under n too.
        novel_count = shorter_than_n - (n - 1)
        ngram_count = word_count - (n - 1)
        means.add(f"novel_{n}grams", 100 * novel_count / ngram_count)

    position = length_sum = square_sum = 0
    while position < word_count:
        fragment_length = copied[position]
        length_sum += fragment_length
        square_sum += fragment_length * fragment_length
        position += max(fragment_length, 1)
    means.add("coverage", length_sum / word_count)
    means.add("density", square_sum / word_count)


def _add_absences(means: _RunningMeans, sentences: Sequence[str], mentions: Mentions) -> None:
    """Add the shares of names and numbers that the document lacks. Each counts once, and a name word by word."""
    name_words: dict[str, bool] = {}
    numbers: dict[str, bool] = {}
    for sentence in sentences:
        for name in mentions.names(sentence):
            for word in whole_words(name.text, mentions.language):
                name_words[word] = name.in_document
        for number in mentions.numbers(sentence):
            numbers[number.text] = number.in_document
    for measure, in_document in (("absent_names", name_words), ("absent_numbers", numbers)):
        if in_document:
            absent_count = len(in_document) - sum(in_document.values())
            means.add(measure, 100 * absent_count, count=len(in_document))


def copied_lengths(summary: Sequence[str], document: Sequence[str]) -> list[int]:
    """Return for each position i the greatest n for which `summary[i : i + n]` is also in the document.

    The time is linear in both lengths, since the document runs once through a suffix automaton of the summary.
    Both are read backwards, because the automaton gives the longest match that ends at a position.
    """
    transitions, suffix_links, max_lengths, prefix_states = _build_suffix_automaton(summary[::-1])

    # For each state, this is the length of the longest of its substrings that the document has.
    longest_match = [0] * len(transitions)
    summary_words = transitions[0]
    state = match_length = 0
    for word in reversed(document):
        if word not in summary_words:
            state = match_length = 0
            continue
        while word not in transitions[state]:
            state = suffix_links[state]
            match_length = max_lengths[state]
        state = transitions[state][word]
        match_length += 1
        if match_length > longest_match[state]:
            longest_match[state] = match_length

    shortest_first = sorted(range(1, len(transitions)), key=max_lengths.__getitem__)
    # A document that has a substring also has all suffixes of that substring.
    for state in reversed(shortest_first):
        if longest_match[state]:
            suffix = suffix_links[state]
            longest_match[suffix] = max_lengths[suffix]
    # A state without a match of its own takes the match of its longest suffix.
    for state in shortest_first:
        if not longest_match[state]:
            longest_match[state] = longest_match[suffix_links[state]]
    return [longest_match[state] for state in reversed(prefix_states)]


class _SuffixAutomaton(NamedTuple):
    """Accepts every substring of a list of words. The first three lists are indexed by state, and 0 is the start."""

    transitions: list[dict[str, int]]
    suffix_links: list[int]
    # The length of each state's longest substring.
    max_lengths: list[int]
    # The state that each prefix of the words leads to.
    prefix_states: list[int]


def _build_suffix_automaton(words: Sequence[str]) -> _SuffixAutomaton:
    """Build the automaton by the usual online construction, one word at a time."""
    transitions: list[dict[str, int]] = [{}]
    suffix_links = [-1]
    max_lengths = [0]
    prefix_states = []
    newest = 0
    for word in words:
        state = newest
        newest = len(transitions)
        transitions.append({})
        max_lengths.append(max_lengths[state] + 1)
        suffix_links.append(0)
        prefix_states.append(newest)
        while state >= 0 and word not in transitions[state]:
            transitions[state][word] = newest
            state = suffix_links[state]
        if state < 0:
            continue
        target = transitions[state][word]
        suffix_links[newest] = target
        if max_lengths[target] > max_lengths[state] + 1:
            # Only the shorter substrings of `target` also end at the new word, so they get a state of their own.
            clone = len(transitions)
            transitions.append(transitions[target].copy())
            max_lengths.append(max_lengths[state] + 1)
            suffix_links.append(suffix_links[target])
            suffix_links[target] = suffix_links[newest] = clone
            while state >= 0 and transitions[state].get(word) == target:
                transitions[state][word] = clone
                state = suffix_links[state]
    return _SuffixAutomaton(transitions, suffix_links, max_lengths, prefix_states)
