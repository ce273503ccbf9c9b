"""Tells the tokens that a model's owner has added, such as `<TOPIC>`, from the model's own control tokens.

transformers may call both kinds special. But an added token is read in texts and written in summaries, while a literal
control token in a text must not steer the model.
"""

import re
from collections.abc import Iterable

import regex

from gapsum.text.words import UNSPACED_SCRIPTS

_CONTROL_NAME = re.compile(
    r"""▁?(
        </?s> | <(pad|unk|mask|bos|eos)>
        | <extra_id_\d+>                                                    # T5
        | <(mask|unk)_\w+> | <n>                                            # PEGASUS
        | <unused\d+> | <(start|end)_of_(turn|image)> | <image_soft_token>  # Gemma
        | [a-z]{2}_[A-Z]{2} | [a-z]{3}_[A-Z][a-z]{3} | __[a-z]{2,3}__       # The languages of mBART, NLLB and M2M-100
    )""",
    re.VERBOSE,
)
_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}]+")


def is_control_name(token: str) -> bool:
    """Return whether a token has the name of a control token in one of the well-known vocabularies."""
    return _CONTROL_NAME.fullmatch(token) is not None


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern with one group, which matches the longest of these tokens. Without tokens it matches nothing."""
    alternatives = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def restore_spaces_around(tokens: Iterable[str], text: str) -> str:
    """Return decoded text with the likeliest spacing around added tokens, where the ids do not record it.

    SentencePiece-like tokenizers decode such a token with a space after it and none before. A tag or a word needs both,
    and a word of Chinese or Japanese needs neither. A single character may stand anywhere in a word.
    """
    for token in tokens:
        escaped = regex.escape(token)
        if _UNSPACED.fullmatch(token):
            text = regex.sub(rf"(?<={escaped}) (?=[{UNSPACED_SCRIPTS}\p{{P}}])", "", text)
        elif len(token.strip()) > 1:
            text = regex.sub(rf"(?<=\S)(?={escaped}(?!\w))", " ", text)
    return text
