"""`--gaps-like`: gaps of about the length of the summaries that the model is to write."""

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
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.training.settings import PretrainSettings

_MOST_ROWS = 1000
_LONGEST_PHRASE, _KEPT_PHRASES = 8, 0.6
_WORDS_BY_TOKEN = 0.75
_LEAST_RATIO, _MOST_RATIO = 0.05, 0.5


def with_gaps_like_summaries(settings: PretrainSettings) -> PretrainSettings:
    """Flags that were given stay as they are."""
    if settings.gaps_like is None:
        return settings
    if settings.strategy == "none":
        raise GapsumError("--gaps-like shapes the gaps, and --strategy none has no gaps. Leave one out.")
    if not (lengths := list(itertools.islice(_lengths(settings.gaps_like, settings.encoding), _MOST_ROWS))):
        raise GapsumError(f"--gaps-like needs documents with a column `summary`, and {settings.gaps_like} has none.")
    usual, read = statistics.median_high(summary for _, summary in lengths), settings.input_tokens * _WORDS_BY_TOKEN
    chosen: dict[str, Any]
    if _takes_key_phrases(settings, usual):
        chosen = {"strategy": KEY_PHRASE, "phrase_words": usual, "kept_share": _KEPT_PHRASES}
    else:
        share = statistics.median(summary / min(document, read) for document, summary in lengths)
        chosen = {"ratio": (round(min(max(share, _LEAST_RATIO), _MOST_RATIO), 2),)}
    return settings._with(gaps_like=None, **{name: chosen[name] for name in chosen.keys() & settings._left_open})


def _takes_key_phrases(settings: PretrainSettings, summary_words: int) -> bool:
    """Short summaries get key phrases, unless a flag that belongs to one kind of gap was given."""
    left_open = settings._left_open
    if "strategy" not in left_open:
        return settings.strategy == KEY_PHRASE
    if "phrase_words" not in left_open:
        return True
    asks_for_sentences = "ratio" not in left_open or ("score_noise" not in left_open and settings.score_noise)
    return summary_words <= _LONGEST_PHRASE and not asks_for_sentences


def _lengths(path: str, encoding: str) -> Iterator[tuple[int, int]]:
    """The words of each labelled row's document and summary."""
    for file in find_files([path]):
        for row, column in scan_texts(file.path, None, encoding=encoding):
            if isinstance(row, Rejected):
                raise row.error()
            name = next((name for name in SUMMARY_FIELDS if name in row.fields), "")
            try:
                texts = [row.fields.get(column.name), *cell_items(row.fields.get(name), name)[:1], ""]
                document, summary = (len(words(cell_text(text, name))) for text in texts[:2])
            except NoTextError as error:
                raise GapsumError(f"{format_location(row.file, row.line)}: {error}.") from None
            if document and summary:
                yield document, summary
