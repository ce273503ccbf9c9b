"""The tokens that a transformers model expects around its texts. In mBART and M2M-100 they name the language."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from tokenizer.ids import EOS, MASK_SENTENCE


@dataclass(frozen=True)
class Frame:
    before: list[int]
    after: list[int]

    def __len__(self) -> int:
        return len(self.before) + len(self.after)

    def around(self, ids: list[int], limit: int) -> list[int]:
        return [*self.before, *ids[: max(limit - len(self), 0)], *self.after]


@dataclass(frozen=True)
class Marks:
    """What pretraining puts around and into its examples. The defaults are PEGASUS's."""

    source: Frame = field(default_factory=lambda: Frame([], [EOS]))
    target: Frame = field(default_factory=lambda: Frame([], [EOS]))
    # For the first gap, the second and so on. The last serves all further ones.
    gaps: tuple[int, ...] = (MASK_SENTENCE,)


def special_tokens(tokenizer: Any, language: str | None = None) -> tuple[Frame, Frame]:
    """Around a source, and around a target. A `language` becomes the tokenizer's own."""
    if language and (code := _language_code(tokenizer, language)):
        tokenizer.src_lang = tokenizer.tgt_lang = code
    elif language_codes(tokenizer):
        tokenizer.tgt_lang = tokenizer.tgt_lang or tokenizer.src_lang

    def frame(**text: str) -> Frame:
        whole, bare = (tokenizer(**text, add_special_tokens=added)["input_ids"] for added in (True, False))
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        return Frame(whole[:start], whole[start + len(bare) :])

    return frame(text="a"), frame(text_target="a")


def with_end_token(target: Frame, tokenizer: Any, model_ids: Mapping[str, Any]) -> Frame:
    """Return the frame of a target that ends where the model's search stops.

    Tokenizers that were made for decoders alone, such as Gemma's, add no end token, so a model would never learn to
    stop. The start token that they add is the decoder's first input, and so is no label. `model_ids` are the model's
    special ids, under transformers' names; it is empty for a tokenizer without a model.
    """
    if target.after:
        return target
    model_ends = model_ids.get("eos_token_id", tokenizer.eos_token_id)
    model_ends = model_ends if isinstance(model_ends, list) else [model_ends]
    end = tokenizer.eos_token_id if tokenizer.eos_token_id in model_ends else model_ends[0]
    start = model_ids.get("decoder_start_token_id", model_ids.get("bos_token_id", tokenizer.bos_token_id))
    return Frame([] if target.before == [start] else target.before, [] if end is None else [end])


def language_codes(tokenizer: Any) -> dict[str, str]:
    """The tokenizer's name for each language that has a token: de_DE for de."""
    return {it[:2]: it for it in getattr(tokenizer, "lang_code_to_id", ()) if re.fullmatch("[a-z]{2}(_[A-Z]{2})?", it)}


def _language_code(tokenizer: Any, language: str) -> str | None:
    codes = language_codes(tokenizer)
    if codes and language not in codes:
        raise GapsumError(
            f"The model has no token for --language {language}. Give the closest of: {', '.join(sorted(codes))}."
        )
    if not codes and (own := getattr(tokenizer, "src_lang", None)):
        warn(f"--language does not change this model's language token, {own}. Its tokenizer_config.json sets that.")
    return codes.get(language)
