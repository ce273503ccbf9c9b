"""Implements `--gaps-like`, which makes the gaps about as long as the summaries that the model is to write."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from gapsum.labelled.rows import LabelledExample
from gapsum.runtime.errors import GapsumError
from gapsum.text.words import count_dictionary_words, words
from gapsum.training.defaults import is_given
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.training.labelled_rows import read_labelled_rows, without_labelled_file
from pretrain.training.settings import PretrainSettings

_MAX_ROWS = 1000
# Summaries of up to this many words get key phrases as gaps, of which this share also stays in the input.
_MAX_PHRASE_WORDS, _KEPT_SHARE_OF_PHRASES = 8, 0.6
_WORDS_PER_TOKEN = 0.75
_MIN_RATIO, _MAX_RATIO = 0.05, 0.5


def read_gaps_like_rows(settings: PretrainSettings) -> list[LabelledExample]:
    """Return the first rows of the file that `--gaps-like` names."""
    assert settings.gaps_like
    if settings.strategy == "none":
        raise GapsumError("--gaps-like shapes the gaps, and --strategy none has no gaps. Leave one out.")
    return read_labelled_rows(settings.gaps_like, settings, _MAX_ROWS)


def with_gaps_like_summaries(settings: PretrainSettings, rows: Sequence[LabelledExample]) -> PretrainSettings:
    """Return the settings with `--gaps-like` replaced by the values that its rows stand for. Given flags are kept."""
    word_counts = [(count_dictionary_words(row.document), count_dictionary_words(row.references[0])) for row in rows]
    lengths = [(document, summary) for document, summary in word_counts if document and summary]
    if not lengths:
        raise GapsumError(f"--gaps-like needs documents and summaries with words, and {settings.gaps_like} has none.")

    # Key phrases need spaces between words, so here each character of Chinese or Japanese counts as a word.
    summary_words = statistics.median_high(filter(None, (len(words(row.references[0])) for row in rows)))
    values: dict[str, Any]
    if _takes_key_phrases(settings, summary_words):
        values = {"strategy": KEY_PHRASE, "phrase_words": summary_words, "kept_share": _KEPT_SHARE_OF_PHRASES}
    else:
        input_words = settings.input_tokens * _WORDS_PER_TOKEN
        ratio = statistics.median(summary / min(document, input_words) for document, summary in lengths)
        values = {"ratio": (round(min(max(ratio, _MIN_RATIO), _MAX_RATIO), 2),)}
    left_out = {name: value for name, value in values.items() if not is_given(getattr(settings, name))}
    return dataclasses.replace(without_labelled_file(settings, gaps_like=None), **left_out)


def _takes_key_phrases(settings: PretrainSettings, summary_words: int) -> bool:
    """Return whether the gaps are key phrases: for short summaries, unless a given flag asks for one kind of gap."""
    if is_given(settings.strategy):
        return settings.strategy == KEY_PHRASE
    if is_given(settings.phrase_words):
        return True
    asks_for_sentences = is_given(settings.ratio) or (is_given(settings.score_noise) and settings.score_noise > 0)
    return summary_words <= _MAX_PHRASE_WORDS and not asks_for_sentences
