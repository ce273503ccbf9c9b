"""The rules by which a vocabulary rewrites text before it cuts it into pieces."""

import functools
import unicodedata
from typing import Literal

import sentencepiece

Rule = Literal["nmt_nfc", "nmt_nfkc", "nmt_nfkc_cf"]
# The others are SentencePiece's own.
KEEPS_MEANING: Rule = "nmt_nfc"

# The soft hyphen, the zero-width space, the word joiner, the byte order mark, and the marks of writing direction.
# The joiners U+200C and U+200D are invisible too, but they are part of words and of emoji.
_INVISIBLE = "\xad\u200b\u2060\ufeff\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
_LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
_END_OF_DECOMPOSABLE = 0x30000


@functools.cache
def decompositions() -> dict[str, str]:
    """Each character that Unicode can also write in another way, with that way: "é" is "e" and an accent."""
    characters = map(chr, range(_END_OF_DECOMPOSABLE))
    return {it: parts for it in characters if (parts := unicodedata.normalize("NFD", it)) != it}


@functools.cache
def normalizer_of(rule: str) -> sentencepiece.SentencePieceNormalizer:
    if rule != KEEPS_MEANING:
        return sentencepiece.SentencePieceNormalizer(rule_name=rule)
    table = {form: unicodedata.normalize("NFC", form) for pair in decompositions().items() for form in pair}
    table |= {it: unicodedata.normalize("NFKC", it) for it in _LIGATURES}
    table |= dict.fromkeys([*map(chr, [*range(1, 0x20), *range(0x7F, 0xA0)]), *_INVISIBLE], "")
    table |= dict.fromkeys([*filter(str.isspace, map(chr, range(0x3001))), "▁"], " ")
    sentencepiece.set_min_log_level(1)  # It would report the table's size on standard error.
    changes = [(old, new) for old, new in table.items() if old != new]
    return sentencepiece.SentencePieceNormalizer(norm_map=changes, add_dummy_prefix=False, escape_whitespaces=False)
