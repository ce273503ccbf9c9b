"""Tell which kind of checker a name stands for, from its config.json and without importing torch."""

import os
import re
from typing import Any, Literal

from finetune.evaluation.support.settings import DEFAULT_CHECKER, WORDS_CHECKER
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError

# "words" has no model. "nli" is a classifier with an entailment class, and "unnamed" one whose classes have no names.
CheckerKind = Literal["words", "nli", "unnamed", "minicheck-t5", "flan-t5"]

_ENTAILMENT_LABELS = ("entailment", "entailed", "entails", "supports", "supported", "consistent")
_PLACEHOLDER_LABEL = re.compile(r"(?:label_)?\d")


def checker_kind(name: str | None) -> CheckerKind:
    """Return the kind of checker that `name` is, or raise if it is none. None stands for the default checker.

    A classifier with unnamed classes is accepted here, since only loading it shows whether it is a checker.
    """
    name = name or DEFAULT_CHECKER
    if name == WORDS_CHECKER:
        return "words"
    checker = resolve_model(name)
    config = checker.config
    architectures = config.get("architectures") or ()
    if any(architecture.endswith("ForSequenceClassification") for architecture in architectures):
        return _classifier_kind(name, config)
    if config.get("model_type") == "t5":
        known_names = f"{name} {config.get('_name_or_path')}".lower()
        if "minicheck" in known_names:
            return "minicheck-t5"
        # Flan-T5 has a gated feed-forward layer, and the original T5 does not.
        looks_like_flan = "flan" in known_names or "gated" in config.get("feed_forward_proj", "")
        # A model that gapsum has fine-tuned has forgotten how to answer questions.
        is_finetuned = os.path.exists(os.path.join(checker.folder, "decoding.json"))
        if looks_like_flan and not is_finetuned:
            return "flan-t5"
    raise GapsumError(f"{name} is no checker. Name an NLI model, a MiniCheck, a Flan-T5, or '{WORDS_CHECKER}'.")


def _classifier_kind(name: str, config: dict[str, Any]) -> CheckerKind:
    """Return "nli" or "unnamed", or raise if the classes have names and none of them is entailment."""
    if entailment_class(config) is not None:
        return "nli"
    labels = sorted(_class_labels(config).values())
    if len(labels) in (2, 3) and all(map(_PLACEHOLDER_LABEL.fullmatch, labels)):
        return "unnamed"
    raise GapsumError(
        f"{name} is no checker: none of its classes ({', '.join(labels)}) is entailment. "
        "If it is an NLI model, name them in its config.json, under id2label."
    )


def entailment_class(config: dict[str, Any]) -> int | None:
    """Return the index of the class that means entailment, if there is one. NLI models differ in their order."""
    return next((index for index, label in _class_labels(config).items() if label in _ENTAILMENT_LABELS), None)


def _class_labels(config: dict[str, Any]) -> dict[int, str]:
    """Return each class's label in lower case."""
    # transformers leaves `id2label` out of config.json when it has the default of two unnamed classes.
    labels = config.get("id2label") or {0: "0", 1: "1"}
    return {int(index): str(label).lower() for index, label in labels.items()}
