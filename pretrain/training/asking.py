"""Decides how a pretrained model is asked for a summary. This module needs no torch.

Pretraining shows a gap mark wherever a sentence was removed, and a document to summarize has none. So marks may be put
before the document, as in FactPEGASUS (Wan and Bansal, 2022).
"""

from gapsum.io import formats, storage
from gapsum.model.search.decoding import DECODING_FILE, PARTIAL_KEY
from pretrain.training.settings import PretrainSettings
from tokenizer.special_tokens import PretrainingTokens


def gap_marks_of(settings: PretrainSettings) -> int:
    """Return how many gap marks go before a document, for a model that is trained with these resolved settings."""
    if settings.gap_marks is not None:
        return settings.gap_marks
    has_seen_marks = settings.strategy != "none" and settings.kept_share < 1
    return 1 if has_seen_marks else 0


def save_gap_marks(settings: PretrainSettings, folder: str) -> None:
    """Write a decoding.json that has the gap marks, and leaves all other options to the model's transformers files."""
    options = {PARTIAL_KEY: True, "gap_marks": gap_marks_of(settings)}
    storage.write_json(storage.join(folder, DECODING_FILE), formats.DECODING.header | options)


def describe_gap_marks(settings: PretrainSettings, tokens: PretrainingTokens) -> str:
    """Return the paragraph of the model's card on its gap marks, or "" if it is asked without any."""
    count = gap_marks_of(settings)
    if not count:
        return ""
    marks = "a gap mark" if count == 1 else f"{count} gap marks"
    return (
        f"\n\ngapsum asks it for a summary with {marks} before the document. To do the same in transformers, "
        f"begin the input with the ids {tokens.source_with_gaps(count).before}."
    )
