"""Finds near copies that drop or add a negation, or state as a fact what the document only hedges.

Such a claim has all its words from the document, and models often pass it. The rules are for English.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import regex

from gapsum.text.rouge_words import mixed_stems, whole_words
from gapsum.text.sentences import split_sentences
from gapsum.text.stop_words import STOP_WORDS

# The share of a clause's content words that one clause of the document must have, for it to count as a copy.
_NEAR_COPY = 0.75

_UNTRUE = (
    r"(?:(?:false|untrue|incorrect|wrong|unfounded|debunked|disproved|a myth|a lie|a hoax"
    r"|(?:not|\w+n ?['’]t) (?:true|correct|the case))(?: to (?:say|claim|suggest|think))?)"
)
_NEGATION = (
    r"no (?:evidence|proof|signs?|indication|suggestion)"
    r"|not(?! (?:only|just)\b)|\w+n ?['’]t|cannot|never|no(?![.-]| \d| (?:more|less|fewer) than| doubt)"
    r"|none|nobody|neither|nor|without|(?:fail|refus|declin)(?:e|es|s|ed|ing)?(?= to\b)|unable|den(?:y|ies|ied|ying)"
    r"|falsely|wrongly|unlikely"
)
_HEDGE = (
    # "May" is also a month and a name.
    r"(?<!\b(?:in|on|of|by|last|next|since|until|from|to|early|late|mrs|ms) )(?-i:may)(?= \p{L})"
    r"|might|could(?! not)|should|perhaps|maybe|possibly|probably|potentially"
    r"|allegedly|reportedly|supposedly|apparently"
    r"|(?:likely|expected|alleged|believed|thought|rumou?red|said|(?:plan|hope|aim|intend|want|threaten)(?:s|n?ed|d)?"
    r"|planning|hoping|tr(?:y|ies|ied|ying)|attempt(?:s|ed|ing)?|(?:appear|seem)(?:s|ed)?)(?= to\b)"
    r"|(?:possible|likely|alleged|rumou?red|rumou?rs?|suspected|feared)(?= that\b)"
    r"|(?:accused|suspected)(?= of\b)|considering|whether|if"
)
# A claim may hedge in these words too, though they are too common to mark a hedge in a document.
_ANY_HEDGE = regex.compile(
    rf"\b(?:{_HEDGE}|unless|would|can|set to|due to|plan(?:s|ned|ning)?|urg(?:es|ed|ing)|charged|reports?|reported"
    r"|(?:claim|alleg|accus|suspect|suggest|believ|expect|propos|hope|possib|rumou?r|fear|warn)\w*)\b",
    regex.IGNORECASE,
)
_MARKER = regex.compile(rf"\b(?:(?P<negation>{_NEGATION})|(?P<hedge>{_HEDGE}))\b", regex.IGNORECASE)
_CALLED_UNTRUE = regex.compile(rf"\b(?:is|are|was|were|proved) {_UNTRUE}\W*$", regex.IGNORECASE)
# "It is false that" governs all that follows, commas and all, until the sentence turns.
_DENIED = regex.compile(
    rf"\b{_UNTRUE} that\b(?P<statement>.*?)(?=;|\b(?:but|because|although|though|while|and (?:he|she|they|it))\b|$)",
    regex.IGNORECASE,
)
_CONDITION = regex.compile(r"\b(?<!even |as )(?:if|unless)\b", regex.IGNORECASE)
_WILL = regex.compile(r"\b(?:will|would)\b", regex.IGNORECASE)
_CLAUSE_END = regex.compile(
    r"[,;:!?](?!\d)|[()—…]| [-–]+ |\b(?:and|but|while|because|although|though|after|before|when|which|who)\b",
    regex.IGNORECASE,
)


@dataclass(frozen=True)
class _Clause:
    # The stems of its content words.
    words: frozenset[str]
    # The first content word after each negation, and after each hedge.
    negated: tuple[str, ...]
    hedged: tuple[str, ...]
    # Whether it holds only under a condition that its sentence states.
    is_conditional: bool

    @classmethod
    def of(cls, text: str, is_conditional: bool) -> Self:
        words = _content_words(text)
        governed: dict[str | None, list[str]] = {"negation": [], "hedge": []}
        for marker in _MARKER.finditer(text):
            governed[marker.lastgroup] += _content_words(text[marker.end() :])[:1] or words[-1:]
        if verdict := _CALLED_UNTRUE.search(text):  # "The story that he left is false."
            governed["negation"] = _content_words(text[: verdict.start()])[-1:]
        return cls(frozenset(words), tuple(governed["negation"]), tuple(governed["hedge"]), is_conditional)


def changed_stance(claim: str, passage: str) -> list[str]:
    """Return "negation" and "certainty", each if a clause of the claim copies the passage but changes that."""
    sources, changes = _clauses(passage), set[str]()
    for clause in _clauses(claim):
        most_shared = max((len(clause.words & source.words) for source in sources), default=0)
        if most_shared < max(_NEAR_COPY * len(clause.words), 2):
            continue
        originals = [source for source in sources if len(clause.words & source.words) == most_shared]
        changes |= set.intersection(*(set(_changes(clause, original, claim)) for original in originals))
    return sorted(changes)


def _changes(clause: _Clause, original: _Clause, claim: str) -> Iterator[str]:
    """A marker counts only if both clauses have the word that it governs."""
    drops_negation = not clause.negated and not clause.words.isdisjoint(original.negated)
    adds_negation = not original.negated and not original.words.isdisjoint(clause.negated)
    if drops_negation or adds_negation:
        yield "negation"
    is_hedged = original.is_conditional or not clause.words.isdisjoint(original.hedged)
    # The "report" of "may report a loss" is copied, and does not stand in for the hedge.
    keeps_hedge = any(original.words.isdisjoint(_content_words(hedge)) for hedge in _ANY_HEDGE.findall(claim))
    if is_hedged and not keeps_hedge:
        yield "certainty"


def _clauses(text: str) -> list[_Clause]:
    clauses = []
    for sentence in split_sentences(text):
        has_condition = bool(_CONDITION.search(sentence))
        for denied in _DENIED.finditer(sentence):
            words = _content_words(denied["statement"])
            clauses.append(_Clause(frozenset(words), negated=tuple(words), hedged=(), is_conditional=False))
        for clause in _CLAUSE_END.split(_DENIED.sub(";", sentence)):
            clauses.append(_Clause.of(clause, has_condition and bool(_WILL.search(clause))))
    return clauses


def _content_words(text: str) -> list[str]:
    """Return the stems of the words that are neither stop words nor markers."""
    text = _MARKER.sub(" ", text)
    return [stem for stem, word in zip(mixed_stems(text), whole_words(text), strict=True) if word not in STOP_WORDS]
