"""The parts of a document that a claim is checked against."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from finetune.evaluation.mentions import Mentions
from gapsum.runtime.batching import fitting
from gapsum.text.rouge_words import mixed_stems, whole_words
from gapsum.text.sentences import split_sentences
from gapsum.text.stop_words import STOP_WORDS

_MOST_GATHERED = 3


@dataclass(frozen=True)
class Wording:
    """Stems, without the stop words, and the pairs of neighbours among all stems."""

    words: list[str]
    pairs: list[tuple[str, str]]

    @classmethod
    def of(cls, text: str) -> "Wording":
        stems = mixed_stems(text)
        telling = [stem for stem, word in zip(stems, whole_words(text), strict=True) if word not in STOP_WORDS]
        return cls(telling, list(itertools.pairwise(stems)))

    @functools.cached_property
    def units(self) -> set[object]:
        return {*self.words, *self.pairs}


class Passages:
    """`tokens` counts a text's, and no passage has more than `most`."""

    def __init__(self, document: str, language: str, tokens: Callable[[str], int], most: int) -> None:
        self.mentions, self._most = Mentions(document), most
        self._sentences = [part for it in split_sentences(document, language) for part in cut_to_fit(it, tokens, most)]
        self._tokens, self._wordings = list(map(tokens, self._sentences)), list(map(Wording.of, self._sentences))
        self.units = set[object]().union(*(wording.units for wording in self._wordings))

    @functools.cached_property
    def chunks(self) -> list[str]:
        """The whole document."""
        groups = fitting(range(len(self._sentences)), self._tokens.__getitem__, self._most)
        return [self._joined(group, " ") for group in groups]

    def closest(self, claim: Wording) -> tuple[str, str]:
        """The few sentences that together have most of its wording: as a checker reads them, and as people do."""
        left, room, chosen = set(claim.units), self._most, list[int]()
        while len(chosen) < _MOST_GATHERED:
            short_enough = (number for number, tokens in enumerate(self._tokens) if tokens <= room)
            best = max(short_enough, key=lambda number: len(left & self._wordings[number].units), default=None)
            if best is None or (chosen and left.isdisjoint(self._wordings[best].units)):
                break
            chosen.append(best)
            left, room = left - self._wordings[best].units, room - self._tokens[best]
        return self._joined(sorted(chosen), " "), self._joined(sorted(chosen), " … ")

    def _joined(self, numbers: Sequence[int], gap: str) -> str:
        joints = ["", *(" " if after == before + 1 else gap for before, after in itertools.pairwise(numbers))]
        return "".join(joint + self._sentences[number] for joint, number in zip(joints, numbers, strict=False))


def cut_to_fit(text: str, tokens: Callable[[str], int], most: int) -> Iterator[str]:
    """Halves a text until each part fits, at a space where there is one."""
    if len(text) < 2 or (len(text) < 20 * most and tokens(text) <= most):
        yield text
        return
    middle = len(text) // 2
    middle = text.rfind(" ", middle // 2, middle + 1) + 1 or middle
    for half in filter(None, (text[:middle].strip(), text[middle:].strip())):
        yield from cut_to_fit(half, tokens, most)
