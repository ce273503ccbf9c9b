"""What every kind of model gives for a document. Needs no torch."""

from dataclasses import dataclass, field
from typing import Any

from finetune.decoding.lost_characters import UNKNOWN_MARK
from gapsum.text.sentences import split_sentences
from tokenizer.ids import LINE_BREAK_PIECE

# Among a summary's details: each one's `prediction` and `log_probability`, the likeliest first.
CANDIDATES = "candidates"
# The mark for an unknown character is a question mark, and would end a sentence. No text has this noncharacter.
_MARK_WHILE_SPLITTING = "\ufdd0"


@dataclass(frozen=True)
class Summary:
    text: str  # One sentence a line.
    cut: bool  # Whether some of the document went unread.
    details: dict[str, Any] = field(default_factory=dict)  # Further fields of its row.


def as_lines(text: str, language: str) -> str:
    """One sentence a line. Some tokenizers give PEGASUS's line break as text."""
    text = text.replace(LINE_BREAK_PIECE, "\n").replace(UNKNOWN_MARK, _MARK_WHILE_SPLITTING)
    lines = "\n".join(" ".join(sentence.split()) for sentence in split_sentences(text, language))
    return lines.replace(_MARK_WHILE_SPLITTING, UNKNOWN_MARK)
