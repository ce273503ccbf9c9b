"""Divides a document that is too long for a model into windows that fit."""

import bisect
import itertools
import math
import re

from finetune.models.codec import Codec
from finetune.models.settings import Decoding
from gapsum.text.sentences import spaced_sentences

_SAMPLE_CHARACTERS = 50_000
# Sentence ends seldom fall at equal distances, so windows are planned a little below the limit.
_FILLED = 0.9


def windows_of(text: str, codec: Codec, decoding: Decoding) -> list[str]:
    """Parts of about equal length. They end with sentences, or within an overlong one with words or characters."""
    if len(text) < 2 or not codec.source(text, decoding.input_tokens, decoding.prefix).cut:
        return [text]
    units = spaced_sentences(text.strip(), decoding.language)
    text = "".join(units)  # With its wrapped lines joined.
    if len(units) < 2:
        units = re.findall(r"\S+\s*", text)
    ends = list(itertools.accumulate(map(len, units)))[:-1] or range(1, len(text))
    sample = text[:_SAMPLE_CHARACTERS]
    tokens = len(codec.source(sample, 4 * _SAMPLE_CHARACTERS).ids) * len(text) / max(len(sample), 1)
    count = max(math.ceil(tokens / (_FILLED * decoding.input_tokens)), 2)

    def nearest_end(place: float) -> int:
        after = bisect.bisect(ends, place)
        return min(ends[max(after - 1, 0) : after + 1], key=lambda end: abs(end - place), default=0)

    borders = sorted({0, len(text), *(nearest_end(len(text) * part / count) for part in range(1, count))})
    return [window for a, b in itertools.pairwise(borders) for window in windows_of(text[a:b], codec, decoding)]
