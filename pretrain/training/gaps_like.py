"""Implements `--gaps-like`, which makes the gaps about as long as the summaries that the model is to write."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from gapsum.records import (
    SUMMARY_FIELDS,
    NoTextError,
    Rejected,
    cell_items,
    cell_text,
    find_files,
    format_location,
    scan_texts,
)
from gapsum.runtime.errors import GapsumError
from gapsum.text.words import words
from gapsum.training.defaults import is_given
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.training.settings import PretrainSettings

_MAX_ROWS = 1000
# Summaries of up to this many words get key phrases as gaps, of which this share also stays in the input.
_MAX_PHRASE_WORDS, _KEPT_SHARE_OF_PHRASES = 8, 0.6
_WORDS_PER_TOKEN = 0.75
_MIN_RATIO, _MAX_RATIO = 0.05, 0.5


def with_gaps_like_summaries(settings: PretrainSettings) -> PretrainSettings:
    """Return the settings with `--gaps-like` replaced by the values that it stands for. Given flags are kept."""
    if settings.gaps_like is None:
        return settings
    if settings.strategy == "none":
        raise GapsumError("--gaps-like shapes the gaps, and --strategy none has no gaps. Leave one out.")
    lengths = list(itertools.islice(_word_counts(settings.gaps_like, settings.encoding), _MAX_ROWS))
    if not lengths:
        raise GapsumError(f"--gaps-like needs documents with a column `summary`, and {settings.gaps_like} has none.")

    summary_words = statistics.median_high(summary for _, summary in lengths)
    values: dict[str, Any]
    if _takes_key_phrases(settings, summary_words):
        values = {"strategy": KEY_PHRASE, "phrase_words": summary_words, "kept_share": _KEPT_SHARE_OF_PHRASES}
    else:
        input_words = settings.input_tokens * _WORDS_PER_TOKEN
        ratio = statistics.median(summary / min(document, input_words) for document, summary in lengths)
        values = {"ratio": (round(min(max(ratio, _MIN_RATIO), _MAX_RATIO), 2),)}
    left_out = {name: value for name, value in values.items() if not is_given(getattr(settings, name))}
    return dataclasses.replace(settings, gaps_like=None, **left_out)


def _takes_key_phrases(settings: PretrainSettings, summary_words: int) -> bool:
    """Return whether the gaps are key phrases: for short summaries, unless a given flag asks for one kind of gap."""
    if is_given(settings.strategy):
        return settings.strategy == KEY_PHRASE
    if is_given(settings.phrase_words):
        return True
    asks_for_sentences = is_given(settings.ratio) or (is_given(settings.score_noise) and settings.score_noise > 0)
    return summary_words <= _MAX_PHRASE_WORDS and not asks_for_sentences


def _word_counts(path: str, encoding: str) -> Iterator[tuple[int, int]]:
    """Yield the number of words in the document and in the first summary of each labelled row."""
    for file in find_files([path]):
        for row, column in scan_texts(file.path, None, encoding=encoding):
            if isinstance(row, Rejected):
                raise row.error()
            summary_field = next((name for name in SUMMARY_FIELDS if name in row.fields), "")
            try:
                summaries = cell_items(row.fields.get(summary_field), summary_field)
                document = cell_text(row.fields.get(column.name), summary_field)
                summary = cell_text(summaries[0], summary_field) if summaries else ""
            except NoTextError as error:
                raise GapsumError(f"{format_location(row.file, row.line)}: {error}.") from None
            document_words, summary_words = len(words(document)), len(words(summary))
            if document_words and summary_words:
                yield document_words, summary_words
