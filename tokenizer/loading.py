"""Picks the `ModelTokenizer` that suits a model."""

from gapsum.model.resolve import Model, ModelKind
from tokenizer.model_tokenizer import ModelTokenizer, SentencePieceTokenizer, TransformersTokenizer
from tokenizer.prompts.prompted_tokenizer import PromptedTokenizer


def load_model_tokenizer(model: Model, language: str | None = None) -> ModelTokenizer:
    """Load the tokenizer of a model, or a folder from `tokenizer train`. `language` is one that the user gave."""
    if not model.has_config or model.family.has_own_vocabulary:
        return SentencePieceTokenizer(model.folder)
    if model.kind is ModelKind.DECODER_ONLY:
        return PromptedTokenizer(model)
    return TransformersTokenizer(model.folder, language, model.embedding_rows)
