"""Find the parts of a document that a claim is checked against."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from finetune.evaluation.support.mentions import Mentions
from gapsum.runtime.batching import batches_of_at_most
from gapsum.text.rouge_words import mixed_stems, whole_words
from gapsum.text.sentences import split_sentences
from gapsum.text.stop_words import STOP_WORDS

_MAX_EVIDENCE_SENTENCES = 3
# A text with this many characters for each allowed token is taken to be too long, without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 20


@dataclass(frozen=True)
class Wording:
    """Holds a text's stemmed words and bigrams, by which it is compared with other texts."""

    content_words: list[str]
    # Unlike `content_words`, these include the stop words.
    bigrams: list[tuple[str, str]]

    @classmethod
    def from_text(cls, text: str, language: str) -> Self:
        """Stem a text, and collect its content words and bigrams."""
        stems, words = mixed_stems(text, language), whole_words(text, language)
        content_words = [stem for stem, word in zip(stems, words, strict=True) if word not in STOP_WORDS]
        return cls(content_words, list(itertools.pairwise(stems)))

    @functools.cached_property
    def ngrams(self) -> set[object]:
        """Return the content words and the bigrams in one set."""
        return {*self.content_words, *self.bigrams}


class Evidence(NamedTuple):
    """Holds the sentences of a document that are closest to a claim, joined in two ways."""

    # The checker's model reads this.
    text: str
    # People read this. It has "…" where sentences were skipped.
    display_text: str


class Passages:
    """Holds a document's sentences, and joins them into passages of at most `max_tokens` tokens."""

    def __init__(self, document: str, language: str, count_tokens: Callable[[str], int], max_tokens: int) -> None:
        self.language = language
        self.mentions = Mentions(document, language)
        self._max_tokens = max_tokens
        self._sentences: list[str] = []
        for sentence in split_sentences(document, language):
            self._sentences.extend(split_to_fit(sentence, count_tokens, max_tokens))
        self._token_counts = [count_tokens(sentence) for sentence in self._sentences]
        self._sentence_ngrams = [Wording.from_text(sentence, language).ngrams for sentence in self._sentences]
        self.ngrams = set[object]().union(*self._sentence_ngrams)

    @functools.cached_property
    def chunks(self) -> list[str]:
        """Return the whole document as consecutive passages."""
        groups = batches_of_at_most(range(len(self._sentences)), self._token_counts.__getitem__, self._max_tokens)
        return [self._join(indices, " ") for indices in groups]

    def find_evidence(self, claim: Wording) -> Evidence:
        """Greedily choose the few sentences that together have most of the claim's words and bigrams."""
        uncovered = set(claim.ngrams)
        tokens_left = self._max_tokens
        chosen: list[int] = []
        while len(chosen) < _MAX_EVIDENCE_SENTENCES:
            gains = {
                index: len(uncovered & ngrams)
                for index, ngrams in enumerate(self._sentence_ngrams)
                if self._token_counts[index] <= tokens_left
            }
            if not gains:
                break
            best = max(gains, key=gains.__getitem__)
            # The first sentence is taken even if it shares nothing, so that the model has something to read.
            if chosen and gains[best] == 0:
                break
            chosen.append(best)
            uncovered -= self._sentence_ngrams[best]
            tokens_left -= self._token_counts[best]
        chosen.sort()
        return Evidence(self._join(chosen, " "), self._join(chosen, " … "))

    def _join(self, indices: Sequence[int], gap: str) -> str:
        """Join sentences with a space where they are neighbours in the document, and otherwise with `gap`."""
        pieces = []
        for position, index in enumerate(indices):
            if position > 0:
                pieces.append(" " if index == indices[position - 1] + 1 else gap)
            pieces.append(self._sentences[index])
        return "".join(pieces)


def split_to_fit(text: str, count_tokens: Callable[[str], int], max_tokens: int) -> Iterator[str]:
    """Halve a text until each part has at most `max_tokens` tokens, at a space where there is one."""
    may_fit = len(text) < _MAX_CHARACTERS_PER_TOKEN * max_tokens
    if len(text) < 2 or (may_fit and count_tokens(text) <= max_tokens):
        yield text
        return
    middle = len(text) // 2
    space = text.rfind(" ", middle // 2, middle + 1)
    cut = space + 1 if space >= 0 else middle
    for half in (text[:cut].strip(), text[cut:].strip()):
        if half:
            yield from split_to_fit(half, count_tokens, max_tokens)
