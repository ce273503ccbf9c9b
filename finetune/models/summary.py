"""Defines `Summary`, which every kind of model returns for a document. Needs no torch."""

from dataclasses import dataclass, field
from typing import Any

from gapsum.text.sentences import split_sentences
from tokenizer.ids import LINE_BREAK_PIECE
from tokenizer.spelling import UNKNOWN_MARK

# The keys under which output rows and HTTP replies give these two fields of a `Summary`.
SHARE_READ = "share_read"
HIT_LENGTH_LIMIT = "hit_length_limit"
# The key of the candidates among a summary's extra fields. Each has its `prediction`, `log_probability` and
# `hit_length_limit`, and the likeliest comes first.
CANDIDATES = "candidates"
# `UNKNOWN_MARK` is a question mark, and would end a sentence. This noncharacter, which no text has, stands in for it.
_MARK_WHILE_SPLITTING = "\ufdd0"


@dataclass(frozen=True)
class Summary:
    """A model's summary of one document."""

    # The summary, with one sentence a line.
    text: str
    # The share of the document that the model saw. It is 1 only if nothing was left out.
    share_read: float = 1.0
    # Whether the limit on its tokens ended the summary, and not the model.
    hit_length_limit: bool = False
    # Extra fields for the summary's output row, such as `candidates`, `problem`, or an extractor's `selected`.
    extra_fields: dict[str, Any] = field(default_factory=dict)


def share_of_document(part: str, document: str) -> float:
    """Return the share of a document's characters, white space aside, that are in a part. It is never rounded to 1."""
    share = _count_non_space(part) / max(_count_non_space(document), 1)
    three_digits = float(f"{share:.3g}")
    return min(three_digits, 0.999)


def _count_non_space(text: str) -> int:
    return sum(map(len, text.split()))


def one_sentence_per_line(text: str, language: str) -> str:
    """Return the text with one sentence a line."""
    text = text.replace(LINE_BREAK_PIECE, "\n")  # Some tokenizers decode PEGASUS's line break as text.
    text = text.replace(UNKNOWN_MARK, _MARK_WHILE_SPLITTING)
    lines = [" ".join(sentence.split()) for sentence in split_sentences(text, language)]
    return "\n".join(lines).replace(_MARK_WHILE_SPLITTING, UNKNOWN_MARK)
