"""Decides the language in which a model's documents and summaries are split into sentences."""

import dataclasses
from collections.abc import Iterable
from typing import TypeVar

from finetune.summarizing.settings import ModelSettings
from gapsum.model.language import language_of_model
from gapsum.model.resolve import Model, ModelKind
from gapsum.runtime.progress import say_once
from gapsum.text.language import ENGLISH, choose_language, detect_language

S = TypeVar("S", bound=ModelSettings)

# In these models `--language` also picks the token of the language to write.
_TYPES_WITH_LANGUAGE_TOKENS = ("mbart", "m2m_100")


def with_detected_language(settings: S, model: Model, documents: Iterable[str]) -> S:
    """Return the settings with the documents' language, unless the flag or the model has one. Say which is taken."""
    if settings.language:
        return settings
    if stored := language_of_model(model):  # The model's summaries must be those of its own test.
        choose_language(None, stored._replace(is_binding=True), documents)
        return settings

    if model.kind is ModelKind.STOCK_ENCODER_DECODER and model.model_type in _TYPES_WITH_LANGUAGE_TOKENS:
        detected = detect_language(documents)
        if detected not in (None, ENGLISH):  # The model may translate, so only the user can say what it should write.
            say_once(
                f"Warning: The text reads as {detected}, but {model.name} writes the language that its files name, "
                f"and sentences are split by English rules. For summaries in {detected}, give --language {detected}."
            )
        return settings

    language = choose_language(None, None, documents)
    return settings if language == ENGLISH else dataclasses.replace(settings, language=language)
