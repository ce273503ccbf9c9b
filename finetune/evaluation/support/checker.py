"""A sentence's support joins a model's judgement with the document's words, names and numbers:

    support = (2 * entailment + overlap) / 3, halved if the document lacks one of its names or numbers

The overlap is the share of its words that the document has, times the share of its pairs of words. A summary is as
well supported as its weakest sentence.
"""

import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import regex

from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.passages import Passages, Wording, cut_to_fit
from finetune.evaluation.support.settings import DEFAULT_CHECKER, SUPPORTED
from gapsum.model.device import device_named
from gapsum.runtime.batching import batched
from gapsum.runtime.progress import warn
from gapsum.text.rouge import with_line_breaks
from gapsum.text.sentences import split_sentences

if TYPE_CHECKING:
    from finetune.evaluation.support.entailment import Entailment

_ENTAILMENT_SHARE, _WITH_AN_ABSENCE = 2 / 3, 0.5
# Among many chunks, one often gets over a half by chance.
_CONVINCING_CHUNK = 0.8
# Summaries whose passages are sorted by length together, and the most text that they may hold.
_AT_ONCE, _CHARACTERS_AT_ONCE = {"cpu": 32, "cuda": 512}, 8_000_000
# Without a model, passages are measured in characters.
_PASSAGE_CHARACTERS = 1500
_WORD = regex.compile(r"[\p{L}\p{M}]+")


@dataclass
class _Claim:
    """A sentence, or a part of one that is too long."""

    text: str
    passages: Passages
    shown: str = field(init=False)
    entailment: float = -1.0

    def __post_init__(self) -> None:
        self.closest, self.shown = self.passages.closest(Wording.of(self.text))


class Checker:
    """It loads its model when that is first needed."""

    def __init__(self, name: str | None = None, device: str | None = None, language: str = "en") -> None:
        self.name, self._device, self.language = name or DEFAULT_CHECKER, device, language

    @functools.cached_property
    def _model(self) -> "Entailment | None":
        if (kind := checker_kind(self.name)) == "words":
            return None
        from finetune.evaluation.support.entailment import Entailment

        if self.language != "en" and self.name == DEFAULT_CHECKER:
            warn(f"{self.name} is mostly English. For '{self.language}', name a multilingual NLI model.")
        return Entailment(self.name, kind, device_named(self._device))

    def load(self) -> None:
        """So that a fault shows before other work is done."""
        _ = self._model

    def check(self, pairs: Iterable[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        """For each document and summary, in order: its `support`, and its `sentences`. An empty summary has 0."""
        at_once = _AT_ONCE[self._model.device.type] if self._model else 1
        for batch in batched(pairs, lambda pair: len(pair[0]), _CHARACTERS_AT_ONCE, at_once):
            yield from self._check(batch)

    def _check(self, pairs: Sequence[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        model = self._model
        tokens, most = (model.tokens, model.passage_tokens) if model else (len, _PASSAGE_CHARACTERS)
        # A document's candidates come together, and share many sentences.
        passages = {text: Passages(text, self.language, tokens, most) for text in dict.fromkeys(it for it, _ in pairs)}
        sentences = [[(document, it) for it in self._sentences(summary)] for document, summary in pairs]
        claims = {
            (document, it): [
                _Claim(part, passages[document])
                for part in cut_to_fit(it, tokens, model.claim_tokens if model else most)
            ]
            for document, it in dict.fromkeys(key for keys in sentences for key in keys)
        }
        if model:
            _judge(model, [claim for parts in claims.values() for claim in parts if claim.closest])
        for keys in sentences:
            checked = [_described(key[1], claims[key], bool(model)) for key in keys]
            yield {"support": min((it["support"] for it in checked), default=0.0), "sentences": checked}

    def _sentences(self, summary: str) -> list[str]:
        return [it for it in split_sentences(with_line_breaks(summary), self.language) if any(map(str.isalnum, it))]


def _judge(model: "Entailment", claims: Sequence[_Claim]) -> None:
    """A claim that its closest sentences do not entail is checked against the whole document, chunk by chunk."""
    for claim, found in zip(claims, model.probabilities([(it.closest, it.text) for it in claims]), strict=True):
        claim.entailment = found
    doubted = [(it, chunk) for it in claims if it.entailment < SUPPORTED for chunk in it.passages.chunks]
    doubted = [(claim, chunk) for claim, chunk in doubted if chunk != claim.closest]
    for batch in batched(doubted, lambda it: len(it[1]), _CHARACTERS_AT_ONCE):
        for (claim, chunk), found in zip(batch, model.probabilities([(b, a.text) for a, b in batch]), strict=True):
            if found > max(claim.entailment, _CONVINCING_CHUNK):
                claim.entailment, claim.shown = found, chunk


def _described(sentence: str, parts: Sequence[_Claim], has_model: bool) -> dict[str, Any]:
    weakest, wording = min(parts, key=lambda part: part.entailment), Wording.of(sentence)
    mentions, units = weakest.passages.mentions, weakest.passages.units
    names, numbers = dict(mentions.names(sentence)), dict(mentions.numbers(sentence))
    # The document may spell a number otherwise.
    respelt = {word for text, is_there in numbers.items() if is_there for word in Wording.of(text).words}
    absent = {word for word in wording.words if word not in units and word not in respelt}
    shares = [word not in absent for word in wording.words], [pair in units for pair in wording.pairs]
    support = overlap = math.prod(statistics.fmean(it or [1]) for it in shares) if units else 0.0
    entailment = max(weakest.entailment, 0.0)
    if has_model:
        support = _ENTAILMENT_SHARE * entailment + (1 - _ENTAILMENT_SHARE) * overlap
    if not all((names | numbers).values()):
        support *= _WITH_AN_ABSENCE
    return {
        "text": sentence,
        "support": round(support, 4),
        **({"entailment": round(entailment, 4)} if has_model else {}),
        "passage": weakest.shown,
        "absent_names": [text for text, is_there in names.items() if not is_there],
        "absent_numbers": [text for text, is_there in numbers.items() if not is_there],
        "absent_words": [it for it in dict.fromkeys(_WORD.findall(sentence)) if absent & {*Wording.of(it).words}],
    }
