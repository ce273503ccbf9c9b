"""Score how well a document supports each sentence of its summary.

A sentence's support is a model's judgement, which a lack of word overlap can lower but never raise:

    support = entailment * (2 + overlap) / 3

The overlap is the share of the sentence's words that the document has, times the same share of its bigrams. The
support is multiplied by 0.4, and so fails, if the document lacks one of the sentence's names or numbers, or if the
sentence copies the document but changes a negation or a hedge. A summary's support is that of its weakest sentence.
"""

import copy
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import regex

from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.mentions import Mention
from finetune.evaluation.support.passages import Passages, Wording, split_to_fit
from finetune.evaluation.support.settings import DEFAULT_CHECKER, SUPPORT_THRESHOLD, UNCHECKED_KEY, WORDS_CHECKER
from finetune.evaluation.support.stance import changed_stance
from gapsum.model.device import resolve_device
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once, warn
from gapsum.text.rouge import replace_sentence_marks
from gapsum.text.rouge_words import whole_words
from gapsum.text.sentences import split_sentences
from gapsum.text.words import without_ignorable

if TYPE_CHECKING:
    from finetune.evaluation.support.entailment import EntailmentModel

_OVERLAP_WEIGHT = 1 / 3
# This is under `SUPPORT_THRESHOLD`, so that a mismatch fails whatever the model says.
_MISMATCH_FACTOR = 0.4
# A chunk counts only above this probability, since one of many chunks often gets over 0.5 by chance.
_CHUNK_THRESHOLD = 0.8
# The passages of a batch of summaries are sorted by length together. These limit the batch's summaries and its text.
_BATCH_SUMMARIES = {"cpu": 32, "cuda": 512}
_BATCH_CHARACTERS = 8_000_000
# Without a model there is no tokenizer, so passages and claims are measured in characters.
_PASSAGE_CHARACTERS = 1500
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_REMEDY = f"Name a multilingual NLI model as the checker, or '{WORDS_CHECKER}', which compares words in any script."


class _Claim:
    """Holds a sentence of a summary, or a part of a sentence that is too long, with its evidence in the document."""

    def __init__(self, text: str, passages: Passages) -> None:
        self.text = text
        self.passages = passages
        evidence = passages.find_evidence(Wording.from_text(text, passages.language))
        self.evidence = evidence.text
        # `_set_entailments` updates these two.
        self.entailment = 0.0
        self.best_passage = evidence.display_text

    def is_reworded(self) -> bool:
        """Return whether the evidence has at most half of the claim's content words."""
        words = Wording.from_text(self.text, self.passages.language).content_words
        evidence_ngrams = Wording.from_text(self.evidence, self.passages.language).ngrams
        shared_count = sum(word in evidence_ngrams for word in words)
        return 2 * shared_count <= len(words)


@dataclass(eq=False)
class _Sentence:
    """Holds a sentence of a summary, and the claims that it is split into for the model."""

    text: str
    claims: list[_Claim]


class Checker:
    """Scores summaries against their documents. It loads its model when that is first needed."""

    def __init__(self, name: str | None = None, device: str | None = None, language: str = "en") -> None:
        self.name = name or DEFAULT_CHECKER
        self.language = language
        self._device = device
        self._has_checked_a_summary = False
        self._has_refused_a_summary = False

    @functools.cached_property
    def _model(self) -> "EntailmentModel | None":
        """Load the model, or return None for the checker that only compares words."""
        kind = checker_kind(self.name)
        if kind == "words":
            return None
        from finetune.evaluation.support.entailment import EntailmentModel  # This imports torch.

        self._warn_if_mostly_english()
        return EntailmentModel(self.name, kind, resolve_device(self._device))

    def _warn_if_mostly_english(self) -> None:
        if self.language != "en" and self.name == DEFAULT_CHECKER:
            say_once(f"Warning: {self.name} is mostly English. For '{self.language}', name a multilingual NLI model.")

    def for_language(self, language: str) -> "Checker":
        """Return a checker for text in this language, which shares this one's model."""
        if language == self.language:
            return self
        self.load()
        checker = copy.copy(self)
        checker.language = language
        checker._warn_if_mostly_english()
        return checker

    def load(self) -> None:
        """Load the model at once, so that a failure shows before other work is done."""
        _ = self._model

    def require_readable(self, sample: Iterable[tuple[str, str]]) -> None:
        """Load the model, and raise if it cannot read most of these pairs of a document and a summary."""
        self.load()
        unreadable = [self._cannot_read(document) or self._cannot_read(summary) for document, summary in sample]
        if 2 * sum(unreadable) > len(unreadable):
            raise GapsumError(
                f"{self.name} cannot read {sum(unreadable):,} of {len(unreadable):,} sampled examples. {_REMEDY}"
            )

    def require_any_checked(self) -> None:
        """Raise if `check` has refused every summary that was not empty."""
        if self._has_refused_a_summary and not self._has_checked_a_summary:
            raise GapsumError(f"No summary was checked: {self.name} cannot read the text. {_REMEDY}")

    def check(self, pairs: Iterable[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        """Yield the `support` and the `sentences` for each pair of a document and a summary, in order.

        An empty summary has the support 0. One that the model cannot read has None, and `unchecked` says why.
        """

        def document_length(pair: tuple[str, str]) -> int:
            document, _ = pair
            return len(document)

        max_summaries = _BATCH_SUMMARIES[self._model.device.type] if self._model else 1
        for batch in batches_of_at_least(pairs, document_length, _BATCH_CHARACTERS, max_summaries):
            yield from self._check_batch(batch)

    def _check_batch(self, pairs: Sequence[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        """Run the model on the claims of all readable summaries together, and yield each summary's verdict."""
        summaries = self._split_into_claims(pairs)
        refusals = [self._refusal_reason(sentences) for sentences in summaries]
        if self._model:
            readable = [sentences for sentences, refusal in zip(summaries, refusals, strict=True) if not refusal]
            distinct_sentences = dict.fromkeys(sentence for sentences in readable for sentence in sentences)
            claims = [claim for sentence in distinct_sentences for claim in sentence.claims if claim.evidence]
            _set_entailments(self._model, claims)

        for sentences, refusal in zip(summaries, refusals, strict=True):
            if refusal:
                if not self._has_refused_a_summary:
                    warn(f"{refusal} Such rows get no support. {_REMEDY}")
                self._has_refused_a_summary = True
                yield {"support": None, "sentences": [], UNCHECKED_KEY: refusal}
                continue
            if sentences:
                self._has_checked_a_summary = True
            verdicts = [_score_sentence(sentence, self._model, self.language) for sentence in sentences]
            support = min((verdict["support"] for verdict in verdicts), default=0.0)
            yield {"support": support, "sentences": verdicts}

    def _split_into_claims(self, pairs: Sequence[tuple[str, str]]) -> list[list[_Sentence]]:
        """Return each summary's sentences, with their claims and the evidence for those."""
        count_tokens: Callable[[str], int] = len
        max_passage_size = max_claim_size = _PASSAGE_CHARACTERS
        if self._model:
            count_tokens = self._model.count_tokens
            max_passage_size = self._model.max_passage_tokens
            max_claim_size = self._model.max_claim_tokens

        # The caches pay off for a document's candidate summaries, which come together and share many sentences.
        @functools.cache
        def split_document(document: str) -> Passages:
            return Passages(document, self.language, count_tokens, max_passage_size)

        @functools.cache
        def build_sentence(document: str, text: str) -> _Sentence:
            passages = split_document(document)
            claims = [_Claim(part, passages) for part in split_to_fit(text, count_tokens, max_claim_size)]
            return _Sentence(text, claims)

        summaries = []
        for document, summary in pairs:
            texts = split_sentences(replace_sentence_marks(summary), self.language)
            summaries.append([build_sentence(document, text) for text in texts if any(map(str.isalnum, text))])
        return summaries

    def _refusal_reason(self, sentences: Sequence[_Sentence]) -> str | None:
        """Return why a summary cannot be checked, or None if it can."""
        if any(self._cannot_read(sentence.text) for sentence in sentences):
            return f"{self.name} cannot read the script of a summary."
        if any(self._cannot_read(claim.evidence) for sentence in sentences for claim in sentence.claims):
            return f"{self.name} cannot read the script of a document."
        return None

    def _cannot_read(self, text: str) -> bool:
        """Return whether at least half of the words are unreadable to the model. Without a model, none is."""
        if self._model is None or text.isascii():
            return False
        words = [word for word in whole_words(text) if any(map(str.isalpha, word))]
        readable_count = sum(map(self._model.can_read, words))
        return len(words) > 0 and 2 * readable_count <= len(words)


def _set_entailments(model: "EntailmentModel", claims: Sequence[_Claim]) -> None:
    """Set each claim's `entailment` to the model's probability, given the claim's evidence.

    Word overlap cannot find the source of a claim that is mostly reworded. If such a claim fails, the model reads the
    whole document, chunk by chunk. Doing that for every claim that fails passes more false ones, and takes far longer.
    """
    probabilities = model.probabilities([(claim.evidence, claim.text) for claim in claims])
    for claim, probability in zip(claims, probabilities, strict=True):
        claim.entailment = probability

    def chunk_length(retry: tuple[_Claim, str]) -> int:
        _, chunk = retry
        return len(chunk)

    reworded_failures = [claim for claim in claims if claim.entailment < SUPPORT_THRESHOLD and claim.is_reworded()]
    retries = [
        (claim, chunk) for claim in reworded_failures for chunk in claim.passages.chunks if chunk != claim.evidence
    ]
    for batch in batches_of_at_least(retries, chunk_length, _BATCH_CHARACTERS):
        probabilities = model.probabilities([(chunk, claim.text) for claim, chunk in batch])
        for (claim, chunk), probability in zip(batch, probabilities, strict=True):
            if probability > max(claim.entailment, _CHUNK_THRESHOLD):
                claim.entailment = probability
                claim.best_passage = chunk


def _score_sentence(sentence: _Sentence, model: "EntailmentModel | None", language: str) -> dict[str, Any]:
    """Score a sentence whose claims have their entailments, and list what its document lacks."""
    weakest_claim = min(sentence.claims, key=lambda claim: claim.entailment)
    document = weakest_claim.passages
    evidence = "\n".join(claim.evidence for claim in sentence.claims)
    wording = Wording.from_text(sentence.text, language)

    numbers = list(document.mentions.numbers(sentence.text, evidence))
    absent_numbers = _absent_texts(numbers)
    absent_names = _absent_texts(document.mentions.names(sentence.text))
    absent_stems = _absent_stems(wording, numbers, document)
    absent_words = _words_with_stems(sentence.text, absent_stems, language)
    stance_changes = changed_stance(sentence.text, evidence) if language == "en" else []

    overlap = _overlap(wording, absent_stems, document)
    support = overlap
    has_unreadable_word = False
    if model:
        support = weakest_claim.entailment * (1 - _OVERLAP_WEIGHT * (1 - overlap))
        # The model cannot vouch for a word that it cannot read, such as a Chinese name in an English sentence.
        has_unreadable_word = not all(map(model.can_read, absent_words))
    if absent_names or absent_numbers or stance_changes or has_unreadable_word:
        support *= _MISMATCH_FACTOR

    verdict: dict[str, Any] = {"text": sentence.text, "support": round(support, 4)}
    if model:
        verdict["entailment"] = round(weakest_claim.entailment, 4)
    verdict["passage"] = weakest_claim.best_passage
    verdict["absent_names"] = absent_names
    verdict["absent_numbers"] = absent_numbers
    verdict["absent_words"] = absent_words
    if stance_changes:
        verdict["changed"] = stance_changes
    return verdict


def _absent_texts(mentions: Iterable[Mention]) -> list[str]:
    """Return the texts of the mentions that the document lacks, without repeats."""
    return list(dict.fromkeys(mention.text for mention in mentions if not mention.in_document))


def _absent_stems(wording: Wording, numbers: Iterable[Mention], document: Passages) -> set[str]:
    """Return the stems of the content words that the document lacks."""
    stems = {stem for stem in wording.content_words if stem not in document.ngrams}
    # A number that the document has may be spelt differently there, so its words are not absent.
    for number in numbers:
        if number.in_document:
            stems.difference_update(Wording.from_text(number.text, document.language).content_words)
    return stems


def _words_with_stems(text: str, stems: set[str], language: str) -> list[str]:
    """Return the words of `text` that have one of these stems, as they are written and without repeats."""
    distinct_words = dict.fromkeys(_WORD.findall(without_ignorable(text)))
    return [word for word in distinct_words if not stems.isdisjoint(Wording.from_text(word, language).content_words)]


def _overlap(wording: Wording, absent_stems: set[str], document: Passages) -> float:
    """Return the share of a sentence's content words that the document has, times that of its bigrams."""
    if not document.ngrams:
        return 0.0
    word_share = _share_true([stem not in absent_stems for stem in wording.content_words])
    bigram_share = _share_true([bigram in document.ngrams for bigram in wording.bigrams])
    return word_share * bigram_share


def _share_true(flags: Sequence[bool]) -> float:
    """Return the share of the flags that are true, or 1 if there are none."""
    return statistics.fmean(flags) if flags else 1.0
