"""Declares `--prompt`, and reads the prompt and the positions of a decoder-only model. Needs no torch."""

import os
from collections.abc import Mapping
from typing import Any

from gapsum.commands.settings import setting
from gapsum.io import formats
from gapsum.model.resolve import Model
from gapsum.model.search.decoding import DECODING_FILE, DOCUMENT_PLACEHOLDER

# The keys under which configs give the most tokens that a model can take.
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


def prompt_setting() -> Any:
    """Declare `--prompt`."""
    return setting(
        f"the instruction for a decoder-only model or a server; the document replaces {DOCUMENT_PLACEHOLDER} in it, "
        "or else follows it (default: the model's own, or one that asks for a short summary)",
        None,
    )


def stored_prompt(model: Model) -> str | None:
    """Return the prompt in a decoder-only model's decoding.json, which it has once gapsum has trained it."""
    path = os.path.join(model.folder, DECODING_FILE)
    return formats.DECODING.read(path).get("prompt") if os.path.exists(path) else None


def shared_positions(config: Mapping[str, Any]) -> int | None:
    """Return how many tokens a decoder-only model has for prompt and answer together, or None if it has no limit."""
    text_config = config.get("text_config") or config
    return next((text_config[key] for key in _POSITION_KEYS if text_config.get(key)), None)
