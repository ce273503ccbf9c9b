"""Which kind of checker a name stands for. Needs no torch."""

import os
import re
from typing import Any, Literal

from finetune.evaluation.support.settings import DEFAULT_CHECKER, WORDS_ALONE
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError

Kind = Literal["words", "nli", "unnamed", "minicheck-t5", "flan-t5"]

_ENTAILED = ("entailment", "entailed", "entails", "supports", "supported", "consistent")
_UNNAMED = re.compile(r"(?:label_)?\d")


def checker_kind(name: str | None) -> Kind:
    """Raises if it is no checker. Whether a classifier with unnamed classes is one shows only once it is loaded."""
    if (name := name or DEFAULT_CHECKER) == WORDS_ALONE:
        return "words"
    checker = resolve_model(name)
    config = checker.config
    if any(it.endswith("ForSequenceClassification") for it in config.get("architectures") or ()):
        if entailed_class(config) is not None:
            return "nli"
        labels = sorted(_labels(config).values())
        if len(labels) in (2, 3) and all(map(_UNNAMED.fullmatch, labels)):
            return "unnamed"
        raise GapsumError(
            f"{name} is no checker: none of its classes ({', '.join(labels)}) is entailment. "
            "If it is an NLI model, name them in its config.json, under id2label."
        )
    if config.get("model_type") == "t5":
        known_as = f"{name} {config.get('_name_or_path')}".lower()
        if "minicheck" in known_as:
            return "minicheck-t5"
        # The first T5 is not gated, and a model that gapsum has tuned has forgotten how to answer.
        is_tuned = os.path.exists(os.path.join(checker.folder, "decoding.json"))
        if not is_tuned and ("flan" in known_as or "gated" in config.get("feed_forward_proj", "")):
            return "flan-t5"
    raise GapsumError(f"{name} is no checker. Name an NLI model, a MiniCheck, a Flan-T5, or '{WORDS_ALONE}'.")


def entailed_class(config: dict[str, Any]) -> int | None:
    """NLI models differ in the order of their classes."""
    return next((number for number, label in _labels(config).items() if label in _ENTAILED), None)


def _labels(config: dict[str, Any]) -> dict[int, str]:
    labels = config.get("id2label") or {0: "0", 1: "1"}  # transformers does not save its default.
    return {int(number): str(label).lower() for number, label in labels.items()}
