"""Defines how a vocabulary normalizes text before it cuts that text into pieces."""

import functools
import unicodedata
from typing import Literal

import sentencepiece

Normalization = Literal["nmt_nfc", "nmt_nfkc", "nmt_nfkc_cf"]
# This is gapsum's own rule and the default, which keeps signs such as ³ and ½. The others are SentencePiece's.
NMT_NFC: Normalization = "nmt_nfc"

# These are removed: the soft hyphen, the zero-width space, the word joiner, the byte-order mark, and the marks of
# writing direction. The joiners U+200C and U+200D are invisible too, but they are part of words and of emoji.
_INVISIBLE = "\xad\u200b\u2060\ufeff\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
_LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
_END_OF_DECOMPOSABLE = 0x30000


@functools.cache
def decompositions() -> dict[str, str]:
    """Return the NFD form of each character that has another one: "é" is "e" and an accent."""
    characters = map(chr, range(_END_OF_DECOMPOSABLE))
    return {
        character: parts for character in characters if (parts := unicodedata.normalize("NFD", character)) != character
    }


@functools.cache
def build_normalizer(rule: str) -> sentencepiece.SentencePieceNormalizer:
    """Return SentencePiece's normalizer for one of the rules in `Normalization`."""
    if rule != NMT_NFC:
        return sentencepiece.SentencePieceNormalizer(rule_name=rule)
    control_characters = [chr(code) for code in (*range(1, 0x20), *range(0x7F, 0xA0))]
    spaces = [character for character in map(chr, range(0x3001)) if character.isspace()]
    replacements = {form: unicodedata.normalize("NFC", form) for pair in decompositions().items() for form in pair}
    replacements |= {ligature: unicodedata.normalize("NFKC", ligature) for ligature in _LIGATURES}
    replacements |= dict.fromkeys([*control_characters, *_INVISIBLE], "")
    replacements |= dict.fromkeys([*spaces, "▁"], " ")
    sentencepiece.set_min_log_level(1)  # SentencePiece would report the table's size on standard error.
    changes = [(old, new) for old, new in replacements.items() if old != new]
    return sentencepiece.SentencePieceNormalizer(norm_map=changes, add_dummy_prefix=False, escape_whitespaces=False)
