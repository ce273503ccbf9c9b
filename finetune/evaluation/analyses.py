"""What summaries are like, beside their ROUGE: length, repetition, copying, and what their documents lack."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from finetune.evaluation.copying import copied_lengths
from finetune.evaluation.mentions import Mentions
from finetune.evaluation.support.settings import SUPPORTED
from gapsum.text.rouge_words import whole_words

# Name in JSON: (label, decimals)
MEASURES = {
    "words": ("Words", 1),
    "sentences": ("Sentences", 1),
    "repeated_trigrams": ("Repeated trigrams, %", 1),
    "novel_1grams": ("Novel words, %", 1),
    "novel_2grams": ("Novel bigrams, %", 1),
    "novel_3grams": ("Novel trigrams, %", 1),
    "novel_4grams": ("Novel 4-grams, %", 1),
    "coverage": ("Extractive coverage", 2),
    "density": ("Extractive density", 2),
    "absent_names": ("Names not in the document, %", 1),
    "absent_numbers": ("Numbers not in the document, %", 1),
    "support": ("Support", 2),
    "unsupported": (f"Support under {SUPPORTED}, %", 1),
}


# A measure's name, and what one summary adds to its numerator and to its denominator.
_Part = tuple[str, float, int]


def measure_rows(columns: Sequence[Mapping[str, float]]) -> list[list[str]]:
    """For a table: the label of each measure that any column has, and its value in each."""
    return [
        [label, *(f"{column[name]:.{decimals}f}" if name in column else "-" for column in columns)]
        for name, (label, decimals) in MEASURES.items()
        if any(name in column for column in columns)
    ]


class Analyses:
    """Running totals for predictions and their first references. Words are whole and unstemmed."""

    def __init__(self) -> None:
        self._documents = 0
        self._totals: dict[str, dict[str, list[float]]] = {
            side: defaultdict(lambda: [0.0, 0.0]) for side in ("predictions", "references")
        }

    def add(
        self, prediction: Sequence[str], reference: Sequence[str] | None, document: str, support: float | None = None
    ) -> None:
        """The summaries are lists of sentences. An empty document is none."""
        predicted, wanted = whole_words(" ".join(prediction)), whole_words(" ".join(reference or ()))
        self._add("predictions", _shape(prediction, predicted))
        if support is not None:
            self._add("predictions", [("support", support, 1), ("unsupported", 100 * (support < SUPPORTED), 1)])
        if reference is not None:
            self._add("references", _shape(reference, wanted))
        source = Mentions(document)
        if not source.words:
            return
        self._documents += 1
        # One pass over the document serves both: no match runs across the empty word between them.
        copied = copied_lengths([*predicted, "", *wanted], source.words)
        self._add("predictions", _copying(copied[: len(predicted)]), _absences(prediction, source))
        self._add("references", _copying(copied[len(predicted) + 1 :]), _absences(reference or (), source))

    def result(self) -> dict[str, Any]:
        """A measure that no row defines is left out."""
        means = {
            side: {name: totals[name][0] / totals[name][1] for name in MEASURES if totals[name][1]}
            for side, totals in self._totals.items()
        }
        return {"documents": self._documents, **means}

    def _add(self, side: str, *groups: Iterable[_Part]) -> None:
        totals = self._totals[side]
        for parts in groups:
            for name, numerator, denominator in parts:
                total = totals[name]
                total[0] += numerator
                total[1] += denominator


def _shape(sentences: Sequence[str], words: list[str]) -> Iterator[_Part]:
    """Repetition = 1 - distinct trigrams / trigrams."""
    yield "words", len(words), 1
    yield "sentences", len(sentences), 1
    if len(words) >= 3:
        distinct = len(set(zip(words, words[1:], words[2:], strict=False)))
        yield "repeated_trigrams", 100 * (1 - distinct / (len(words) - 2)), 1


def _copying(copied: list[int]) -> Iterator[_Part]:
    """Coverage = sum(|f|) / words and density = sum(|f|^2) / words, over the fragments f (Grusky et al., 2018).

    From the summary's first word on, a fragment is the longest stretch that also stands in the document.
    """
    if not copied:
        return
    too_short = 0
    for size in range(1, min(4, len(copied)) + 1):
        too_short += copied.count(size - 1)  # These include the last size - 1 positions, where no n-gram begins.
        yield f"novel_{size}grams", 100 * (too_short - size + 1) / (len(copied) - size + 1), 1
    position = covered = squares = 0
    while position < len(copied):
        fragment = copied[position]
        covered += fragment
        squares += fragment * fragment
        position += fragment or 1
    yield "coverage", covered / len(copied), 1
    yield "density", squares / len(copied), 1


def _absences(sentences: Sequence[str], source: Mentions) -> Iterator[_Part]:
    """Each counts once in a summary, and a name by its words."""
    names = {word: is_there for it in sentences for name, is_there in source.names(it) for word in whole_words(name)}
    numbers = dict(number for sentence in sentences for number in source.numbers(sentence))
    for name, found in (("absent_names", names), ("absent_numbers", numbers)):
        if found:
            yield name, 100 * (len(found) - sum(found.values())), len(found)
