"""The decoding of a decoder-only model, whose prompt and answer share its positions. Needs no torch."""

import dataclasses

from finetune.models.settings import GenerationSettings
from gapsum.model.config import special_token_ids
from gapsum.model.prompt import shared_positions
from gapsum.model.resolve import Model
from gapsum.model.search.decoding import DEFAULT_PROMPT, Decoding
from gapsum.runtime.errors import GapsumError

_DEFAULT_PROMPT_TOKENS = 4096
_DEFAULT_ANSWER_TOKENS = 256


def default_decoding(model: Model) -> Decoding:
    """Return the decoding of a decoder-only model that has stored none, which is greedy.

    Only the token ids are taken from its generation_config.json. The sampling and the penalties there are meant for
    chat, and a repetition penalty would count the document's words against the summary.
    """
    token_ids = special_token_ids(model.folder)
    end_tokens = token_ids.get("eos_token_id", [])
    end_tokens = tuple(end_tokens) if isinstance(end_tokens, list) else (end_tokens,)
    positions = shared_positions(model.config) or _DEFAULT_PROMPT_TOKENS + _DEFAULT_ANSWER_TOKENS
    answer_tokens = min(_DEFAULT_ANSWER_TOKENS, positions // 2)
    return Decoding(
        prompt=DEFAULT_PROMPT,
        input_tokens=min(_DEFAULT_PROMPT_TOKENS, positions - answer_tokens),
        target_tokens=answer_tokens,
        length_penalty="transformers",
        alpha=1.0,
        early_stopping=False,
        end_tokens=end_tokens,
        pad_token=token_ids.get("pad_token_id"),
    )


def within_shared_positions(decoding: Decoding, flags: GenerationSettings, model: Model) -> Decoding:
    """Return the decoding with a window that leaves positions for the answer. Raise if the flags ask for more."""
    positions = shared_positions(model.config)
    if positions is None or decoding.input_tokens + decoding.target_tokens <= positions:
        return decoding
    if flags.input_tokens is not None or decoding.target_tokens >= positions:
        raise GapsumError(
            f"{model.name} has {positions:,} positions for prompt and answer together. "
            "Lower --input-tokens or --target-tokens."
        )
    return dataclasses.replace(decoding, input_tokens=positions - decoding.target_tokens)
