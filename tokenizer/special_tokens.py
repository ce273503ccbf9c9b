"""Finds the special tokens that a transformers model expects around its texts.

In mBART and M2M-100, these tokens also name the language.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from tokenizer.ids import EOS, MASK_SENTENCE


@dataclass(frozen=True)
class SpecialTokens:
    """These special tokens stand before and after a text."""

    before: list[int]
    after: list[int]
    # If the text begins with one of these ids, the id that it maps to stands there instead.
    first_ids: Mapping[int, int] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.before) + len(self.after)

    def around(self, ids: list[int], limit: int) -> list[int]:
        """Return `ids` between the special tokens, truncated so that the whole has at most `limit` tokens."""
        room = max(limit - len(self), 0)
        return [*self.before, *self.opened(ids[:room]), *self.after]

    def opened(self, ids: list[int]) -> list[int]:
        """Return `ids` as they are at the beginning of the text."""
        return [self.first_ids.get(ids[0], ids[0]), *ids[1:]] if ids else []


@dataclass(frozen=True)
class PretrainingTokens:
    """Pretraining puts these special tokens around and into its examples. The defaults are PEGASUS's."""

    source: SpecialTokens = field(default_factory=lambda: SpecialTokens([], [EOS]))
    target: SpecialTokens = field(default_factory=lambda: SpecialTokens([], [EOS]))
    # The mask tokens of the first gap, the second and so on. The last one serves all further gaps.
    gaps: tuple[int, ...] = (MASK_SENTENCE,)

    def source_with_gaps(self, count: int) -> SpecialTokens:
        """Return the tokens around a source whose first `count` sentences were removed."""
        marks = [self.gaps[min(number, len(self.gaps) - 1)] for number in range(count)]
        return SpecialTokens(self.source.before + self.source.opened(marks), self.source.after)


def find_special_tokens(tokenizer: Any, language: str | None = None) -> tuple[SpecialTokens, SpecialTokens]:
    """Return the tokens that `tokenizer` adds around a source and around a target. `language` is set on it first."""
    if language and (code := _language_code(tokenizer, language)):
        tokenizer.src_lang = tokenizer.tgt_lang = code
    elif language_codes(tokenizer):
        tokenizer.tgt_lang = tokenizer.tgt_lang or tokenizer.src_lang

    def added_tokens(**text: str) -> SpecialTokens:
        whole = tokenizer(**text, add_special_tokens=True)["input_ids"]
        bare = tokenizer(**text, add_special_tokens=False)["input_ids"]
        start = next(index for index in range(len(whole) + 1) if whole[index : index + len(bare)] == bare)
        return SpecialTokens(whole[:start], whole[start + len(bare) :])

    return added_tokens(text="a"), added_tokens(text_target="a")


def with_end_token(target: SpecialTokens, tokenizer: Any, model_ids: Mapping[str, Any]) -> SpecialTokens:
    """Return the special tokens of a target, with an end token at which the model's search stops.

    Tokenizers that were made for decoders alone, such as Gemma's, add no end token, so a model would never learn to
    stop. The start token that they add is the decoder's first input, and so is no label. `model_ids` are the model's
    special ids, under transformers' names; it is empty for a tokenizer without a model.
    """
    if target.after:
        return target
    model_ends = model_ids.get("eos_token_id", tokenizer.eos_token_id)
    if not isinstance(model_ends, list):
        model_ends = [model_ends]
    end = tokenizer.eos_token_id if tokenizer.eos_token_id in model_ends else model_ends[0]
    start = model_ids.get("decoder_start_token_id", model_ids.get("bos_token_id", tokenizer.bos_token_id))
    before = [] if target.before == [start] else target.before
    after = [] if end is None else [end]
    return SpecialTokens(before, after)


def language_codes(tokenizer: Any) -> dict[str, str]:
    """Return the tokenizer's code for each language that has a token, such as de_DE for de."""
    codes = getattr(tokenizer, "lang_code_to_id", ())
    return {code[:2]: code for code in codes if re.fullmatch("[a-z]{2}(_[A-Z]{2})?", code)}


def _language_code(tokenizer: Any, language: str) -> str | None:
    """Return the tokenizer's code for `--language`, or None if the tokenizer has no such codes."""
    codes = language_codes(tokenizer)
    if codes and language not in codes:
        raise GapsumError(
            f"The model has no token for --language {language}. Give the closest of: {', '.join(sorted(codes))}."
        )
    if not codes and (token := getattr(tokenizer, "src_lang", None)):
        warn(f"--language does not change this model's language token, {token}. Its tokenizer_config.json sets that.")
    return codes.get(language)
