"""The summary that every kind of model gives for a document. Needs no torch."""

from dataclasses import dataclass, field
from typing import Any

from finetune.models.spelling import UNKNOWN_MARK
from gapsum.text.sentences import split_sentences
from tokenizer.ids import LINE_BREAK_PIECE

# The keys under which rows and replies give these two fields of a `Summary`.
SHARE_READ, HIT_LENGTH_LIMIT = "share_read", "hit_length_limit"
# The key of the candidates among a summary's details. Each has its `prediction`, `log_probability` and
# `hit_length_limit`, and the likeliest comes first.
CANDIDATES = "candidates"
# The mark for an unknown character is a question mark, and would end a sentence. No text has this noncharacter.
_MARK_WHILE_SPLITTING = "\ufdd0"


@dataclass(frozen=True)
class Summary:
    """A model's summary of one document."""

    text: str  # One sentence a line.
    share_read: float = 1.0  # How much of the document the model saw; see `share_of`.
    hit_length_limit: bool = False  # Whether the limit on its tokens ended the summary, and not the model.
    details: dict[str, Any] = field(default_factory=dict)  # Further fields of its row.


def share_of(part: str, document: str) -> float:
    """Return the share of a document's characters, white space aside, that are in a part. It is never rounded to 1."""
    part_size, document_size = (sum(map(len, text.split())) for text in (part, document))
    return min(float(f"{part_size / max(document_size, 1):.3g}"), 0.999)


def one_sentence_per_line(text: str, language: str) -> str:
    """Return the text with one sentence a line. Some tokenizers give PEGASUS's line break as text."""
    text = text.replace(LINE_BREAK_PIECE, "\n").replace(UNKNOWN_MARK, _MARK_WHILE_SPLITTING)
    lines = "\n".join(" ".join(sentence.split()) for sentence in split_sentences(text, language))
    return lines.replace(_MARK_WHILE_SPLITTING, UNKNOWN_MARK)
