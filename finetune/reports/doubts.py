"""The least supported summaries, with their doubtful words marked."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex

from finetune.evaluation.files import read_predictions
from finetune.evaluation.rows import PredictionRow

# No part of a longer word or number is marked, but Chinese and Japanese have no spaces around theirs.
_IN_WORD = r"(?![\p{Han}\p{Hiragana}\p{Katakana}])[\p{L}\p{M}\d]"


def least_supported(path: str, count: int) -> list[PredictionRow]:
    """Of a run or a file. An empty summary has no words to doubt."""
    rows = (row for row in read_predictions(path, unlabelled=True) if row.checked and row.checked["sentences"])
    return heapq.nsmallest(count, rows, key=lambda row: (row.checked or {})["support"])


def weakest_first(sentences: Sequence[Mapping[str, Any]]) -> list[tuple[int, Mapping[str, Any]]]:
    """With their numbers. The page shows only the start of a long summary."""
    return sorted(enumerate(sentences, 1), key=lambda it: it[1]["support"])


def marked(sentence: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Its stretches, each with its kind: "fact" for a name or number that the document lacks, "word", or ""."""
    kinds = dict.fromkeys(sentence["absent_words"], "word")
    kinds |= dict.fromkeys([*sentence["absent_names"], *sentence["absent_numbers"]], "fact")
    pattern = rf"((?<!{_IN_WORD}|\d[.,])\L<absent>(?!{_IN_WORD}|[.,]\d))"
    stretches = regex.split(pattern, sentence["text"], absent=kinds) if kinds else [sentence["text"]]
    return ((text, kinds[text] if number % 2 else "") for number, text in enumerate(stretches) if text)
