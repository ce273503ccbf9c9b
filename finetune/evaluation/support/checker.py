"""A sentence's support is a model's judgement, which the document's words can lower but never raise:

    support = entailment * (2 + overlap) / 3

The overlap is the share of its words that the document has, times the share of its pairs of words. The support is
multiplied by 0.4, and so fails, if the document lacks one of its names or numbers, or if the sentence copies the
document but changes a negation or a hedge. A summary is as well supported as its weakest sentence.
"""

import functools
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import regex

from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.passages import Passages, Wording, cut_to_fit
from finetune.evaluation.support.settings import DEFAULT_CHECKER, SUPPORTED, UNCHECKED, WORDS_ALONE
from finetune.evaluation.support.stance import changed_stance
from gapsum.model.device import device_named
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from gapsum.text.rouge import with_line_breaks
from gapsum.text.rouge_words import whole_words
from gapsum.text.sentences import split_sentences

if TYPE_CHECKING:
    from finetune.evaluation.support.entailment import Entailment

_OVERLAP_WEIGHT = 1 / 3
# It is under `SUPPORTED`, so that a mismatch fails whatever the model says.
_WITH_A_MISMATCH = 0.4
# Among many chunks, one often gets over a half by chance.
_CONVINCING_CHUNK = 0.8
# Summaries whose passages are sorted by length together, and the most text that they may hold.
_AT_ONCE, _CHARACTERS_AT_ONCE = {"cpu": 32, "cuda": 512}, 8_000_000
# Without a model, passages are measured in characters.
_PASSAGE_CHARACTERS = 1500
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_REMEDY = f"Name a multilingual NLI model as the checker, or '{WORDS_ALONE}', which compares words in any script."


@dataclass
class _Claim:
    """A sentence, or a part of one that is too long."""

    text: str
    passages: Passages
    shown: str = field(init=False)
    entailment: float = 0.0

    def __post_init__(self) -> None:
        self.closest, self.shown = self.passages.closest(Wording.of(self.text))

    def is_reworded(self) -> bool:
        """Whether its closest sentences have at most half of its words."""
        words, found = Wording.of(self.text).words, Wording.of(self.closest).units
        return 2 * sum(word in found for word in words) <= len(words)


@dataclass(eq=False)
class _Sentence:
    """A sentence of a summary, with the claims that the model reads of it."""

    text: str
    claims: list[_Claim]


class Checker:
    """Scores summaries against their documents. It loads its model when that is first needed."""

    def __init__(self, name: str | None = None, device: str | None = None, language: str = "en") -> None:
        self.name, self._device, self.language = name or DEFAULT_CHECKER, device, language
        self._has_read = self._has_refused = False

    @functools.cached_property
    def _model(self) -> "Entailment | None":
        if (kind := checker_kind(self.name)) == "words":
            return None
        from finetune.evaluation.support.entailment import Entailment

        if self.language != "en" and self.name == DEFAULT_CHECKER:
            warn(f"{self.name} is mostly English. For '{self.language}', name a multilingual NLI model.")
        return Entailment(self.name, kind, device_named(self._device))

    def load(self) -> None:
        """Load the model, so that a fault shows before other work is done."""
        _ = self._model

    def require_readable(self, sample: Iterable[tuple[str, str]]) -> None:
        """Load the model, and raise if it cannot read most of these documents and summaries."""
        self.load()
        unreadable = [self._cannot_read(document) or self._cannot_read(summary) for document, summary in sample]
        if 2 * sum(unreadable) > len(unreadable):
            raise GapsumError(
                f"{self.name} cannot read {sum(unreadable):,} of {len(unreadable):,} sampled examples. {_REMEDY}"
            )

    def require_some_read(self) -> None:
        """Raise if `check` has refused every summary that was not empty."""
        if self._has_refused and not self._has_read:
            raise GapsumError(f"No summary was checked: {self.name} cannot read the text. {_REMEDY}")

    def check(self, pairs: Iterable[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        """Yield the `support` and the `sentences` of each document's summary, in order.

        An empty summary has the support 0. One that the model cannot read has None, and `unchecked` says why.
        """
        at_once = _AT_ONCE[self._model.device.type] if self._model else 1
        for batch in batched(pairs, lambda pair: len(pair[0]), _CHARACTERS_AT_ONCE, at_once):
            yield from self._check(batch)

    def _check(self, pairs: Sequence[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        model = self._model
        tokens = model.tokens if model else len
        passage_size = model.passage_tokens if model else _PASSAGE_CHARACTERS
        claim_size = model.claim_tokens if model else _PASSAGE_CHARACTERS

        # A document's candidates come together, and share many sentences.
        @functools.cache
        def passages_of(document: str) -> Passages:
            return Passages(document, self.language, tokens, passage_size)

        @functools.cache
        def sentence_of(document: str, text: str) -> _Sentence:
            passages = passages_of(document)
            return _Sentence(text, [_Claim(part, passages) for part in cut_to_fit(text, tokens, claim_size)])

        summaries = [[sentence_of(document, text) for text in self._sentences(summary)] for document, summary in pairs]
        refusals = [self._refusal(sentences) for sentences in summaries]
        if model:
            readable = (sentences for sentences, refusal in zip(summaries, refusals, strict=True) if not refusal)
            distinct = dict.fromkeys(itertools.chain.from_iterable(readable))
            _judge(model, [claim for sentence in distinct for claim in sentence.claims if claim.closest])
        for sentences, refusal in zip(summaries, refusals, strict=True):
            if refusal:
                if not self._has_refused:
                    warn(f"{refusal} Such rows get no support. {_REMEDY}")
                self._has_refused = True
                yield {"support": None, "sentences": [], UNCHECKED: refusal}
            else:
                self._has_read |= bool(sentences)
                checked = [_described(sentence, model, self.language) for sentence in sentences]
                yield {"support": min((found["support"] for found in checked), default=0.0), "sentences": checked}

    def _sentences(self, summary: str) -> list[str]:
        sentences = split_sentences(with_line_breaks(summary), self.language)
        return [sentence for sentence in sentences if any(map(str.isalnum, sentence))]

    def _refusal(self, sentences: Sequence[_Sentence]) -> str | None:
        """Say why a summary cannot be checked, if that is so."""
        if any(self._cannot_read(sentence.text) for sentence in sentences):
            return f"{self.name} cannot read the script of a summary."
        if any(self._cannot_read(claim.closest) for sentence in sentences for claim in sentence.claims):
            return f"{self.name} cannot read the script of a document."
        return None

    def _cannot_read(self, text: str) -> bool:
        """Whether the model cannot read at least half of the words. Overlap alone reads every script."""
        if self._model is None or text.isascii():
            return False
        words = [word for word in whole_words(text) if any(map(str.isalpha, word))]
        return bool(words) and 2 * sum(map(self._model.can_read, words)) <= len(words)


def _judge(model: "Entailment", claims: Sequence[_Claim]) -> None:
    """Set each claim's entailment by its closest sentences.

    Words cannot find the source of a claim that is mostly reworded. If such a claim fails, the model reads the whole
    document, chunk by chunk. Doing so for every claim that fails passes more false ones, and takes far longer.
    """
    probabilities = model.probabilities([(claim.closest, claim.text) for claim in claims])
    for claim, probability in zip(claims, probabilities, strict=True):
        claim.entailment = probability
    doubted = [claim for claim in claims if claim.entailment < SUPPORTED and claim.is_reworded()]
    searches = [(claim, chunk) for claim in doubted for chunk in claim.passages.chunks if chunk != claim.closest]
    for batch in batched(searches, lambda search: len(search[1]), _CHARACTERS_AT_ONCE):
        probabilities = model.probabilities([(chunk, claim.text) for claim, chunk in batch])
        for (claim, chunk), probability in zip(batch, probabilities, strict=True):
            if probability > max(claim.entailment, _CONVINCING_CHUNK):
                claim.entailment, claim.shown = probability, chunk


def _described(sentence: _Sentence, model: "Entailment | None", language: str) -> dict[str, Any]:
    """Score a sentence whose claims the model has judged, and list what its document lacks."""
    text, wording = sentence.text, Wording.of(sentence.text)
    weakest = min(sentence.claims, key=lambda claim: claim.entailment)
    mentions, units = weakest.passages.mentions, weakest.passages.units
    closest = "\n".join(claim.closest for claim in sentence.claims)
    names, numbers = list(mentions.names(text)), list(mentions.numbers(text, closest))
    # The document may spell a number otherwise.
    respelt = {word for number, is_there in numbers if is_there for word in Wording.of(number).words}
    absent_stems = {word for word in wording.words if word not in units and word not in respelt}
    absent_words = [word for word in dict.fromkeys(_WORD.findall(text)) if absent_stems & {*Wording.of(word).words}]
    absent_names, absent_numbers = _absent(names), _absent(numbers)
    changed = changed_stance(text, closest) if language == "en" else []

    share_of_words = statistics.fmean([word not in absent_stems for word in wording.words] or [1])
    share_of_pairs = statistics.fmean([pair in units for pair in wording.pairs] or [1])
    overlap = share_of_words * share_of_pairs if units else 0.0
    support = weakest.entailment * (1 - _OVERLAP_WEIGHT * (1 - overlap)) if model else overlap
    # The model cannot vouch for a word that it cannot read, such as a Chinese name in an English sentence.
    has_unread_word = model is not None and not all(map(model.can_read, absent_words))
    if absent_names or absent_numbers or changed or has_unread_word:
        support *= _WITH_A_MISMATCH
    return {
        "text": text,
        "support": round(support, 4),
        **({"entailment": round(weakest.entailment, 4)} if model else {}),
        "passage": weakest.shown,
        "absent_names": absent_names,
        "absent_numbers": absent_numbers,
        "absent_words": absent_words,
        **({"changed": changed} if changed else {}),
    }


def _absent(mentions: Iterable[tuple[str, bool]]) -> list[str]:
    return list(dict.fromkeys(text for text, is_there in mentions if not is_there))
