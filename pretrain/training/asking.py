"""Decides how a pretrained model is asked for a summary. This module needs no torch.

Pretraining shows a gap mark wherever a sentence was removed, and a document to summarize has none. So marks may be put
before the document, as in FactPEGASUS (Wan and Bansal, 2022).
"""

from pretrain.training.settings import PretrainSettings


def gap_marks_of(settings: PretrainSettings) -> int:
    """Return how many gap marks go before a document, for a model that is trained with these resolved settings."""
    has_seen_marks = settings.strategy != "none" and settings.kept_share < 1
    return 1 if has_seen_marks else 0
