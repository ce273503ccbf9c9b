"""Find near copies that drop or add a negation, or state as a fact what the document only hedges.

Such a claim has all its words from the document, and models often pass it. The rules are for English.
"""

from dataclasses import dataclass
from typing import Self

import regex

from gapsum.text.rouge_words import mixed_stems, whole_words
from gapsum.text.sentences import split_sentences
from gapsum.text.stop_words import STOP_WORDS

# A clause is a near copy if one clause of the document has this share of its content words, and at least this many.
_NEAR_COPY_SHARE = 0.75
_NEAR_COPY_MIN_WORDS = 2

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
# A marker is a word or phrase that negates or hedges what follows it.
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
    """Holds a clause's content words, and which of them it negates or hedges. All words are stems."""

    words: frozenset[str]
    # These are the first content word after each negation, and after each hedge.
    negated: tuple[str, ...]
    hedged: tuple[str, ...]
    # This is true if the clause holds only under a condition that its sentence states.
    is_conditional: bool

    @classmethod
    def from_text(cls, text: str, is_conditional: bool) -> Self:
        """Parse a clause. A marker governs the next content word, or the last one if none follows."""
        words = _content_words(text)
        negated: list[str] = []
        hedged: list[str] = []
        for marker in _MARKER.finditer(text):
            following_words = _content_words(text[marker.end() :])
            governed = following_words[:1] if following_words else words[-1:]
            if marker["negation"]:
                negated += governed
            else:
                hedged += governed
        # In "The story that he left is false", the negation comes after the word that it governs.
        if called_untrue := _CALLED_UNTRUE.search(text):
            negated = _content_words(text[: called_untrue.start()])[-1:]
        return cls(frozenset(words), tuple(negated), tuple(hedged), is_conditional)


def changed_stance(claim: str, passage: str) -> list[str]:
    """Return what the claim changes in the clauses that it copies from the passage: "certainty" and "negation"."""
    passage_clauses = _split_clauses(passage)
    changes: set[str] = set()
    for clause in _split_clauses(claim):
        changes_by_original = [
            _stance_changes(clause, original, claim) for original in _find_originals(clause, passage_clauses)
        ]
        # If several clauses of the passage match equally well, a change counts only if it differs from all of them.
        if changes_by_original:
            changes |= set.intersection(*changes_by_original)
    return sorted(changes)


def _find_originals(clause: _Clause, passage_clauses: list[_Clause]) -> list[_Clause]:
    """Return the passage's clauses that share most words with `clause`, or [] if it is a near copy of none."""
    max_shared = max((len(clause.words & other.words) for other in passage_clauses), default=0)
    if max_shared < max(_NEAR_COPY_SHARE * len(clause.words), _NEAR_COPY_MIN_WORDS):
        return []
    return [other for other in passage_clauses if len(clause.words & other.words) == max_shared]


def _stance_changes(clause: _Clause, original: _Clause, claim: str) -> set[str]:
    """Return how a clause of `claim` differs from its original. A marker counts only if both have its governed word."""
    changes = set()
    drops_negation = not clause.negated and not clause.words.isdisjoint(original.negated)
    adds_negation = not original.negated and not original.words.isdisjoint(clause.negated)
    if drops_negation or adds_negation:
        changes.add("negation")

    original_is_hedged = original.is_conditional or not clause.words.isdisjoint(original.hedged)
    # A hedge must be the claim's own word: the "report" in "may report a loss" is copied, and does not replace "may".
    claim_is_hedged = any(original.words.isdisjoint(_content_words(hedge)) for hedge in _ANY_HEDGE.findall(claim))
    if original_is_hedged and not claim_is_hedged:
        changes.add("certainty")
    return changes


def _split_clauses(text: str) -> list[_Clause]:
    """Split a text into clauses. What follows "it is false that" is one clause, with all its words negated."""
    clauses = []
    for sentence in split_sentences(text):
        for denied in _DENIED.finditer(sentence):
            words = _content_words(denied["statement"])
            clauses.append(_Clause(frozenset(words), negated=tuple(words), hedged=(), is_conditional=False))
        has_condition = bool(_CONDITION.search(sentence))
        rest_of_sentence = _DENIED.sub(";", sentence)
        for clause_text in _CLAUSE_END.split(rest_of_sentence):
            is_conditional = has_condition and bool(_WILL.search(clause_text))
            clauses.append(_Clause.from_text(clause_text, is_conditional))
    return clauses


def _content_words(text: str) -> list[str]:
    """Return the stems of the words that are neither stop words nor markers."""
    text = _MARKER.sub(" ", text)
    return [stem for stem, word in zip(mixed_stems(text), whole_words(text), strict=True) if word not in STOP_WORDS]
