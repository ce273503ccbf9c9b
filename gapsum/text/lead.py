"""The LEAD baseline takes a document's first sentences as its summary."""

import statistics
from collections.abc import Iterable

from gapsum.text.sentences import split_sentences


def lead(document: str, sentences: int, language: str = "en") -> str:
    """Return the document's first sentences, one on each line."""
    return "\n".join(split_sentences(document, language)[:sentences])


def median_sentences(summaries: Iterable[str], language: str) -> int:
    """Return the summaries' median number of sentences, and at least 1. LEAD takes as many to compare with them."""
    counts = [len(split_sentences(summary, language)) for summary in summaries]
    return max(statistics.median_high(counts), 1) if counts else 1
