"""A key phrase as the gap, for summaries that are much shorter than a sentence, such as titles and subject lines."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pretrain.gaps.example import Example, Scored
from tokenizer.ids import LINE_BREAK_PIECE, UNKNOWN, WORD_START

KEY_PHRASE = "key-phrase"
# A piece among the commonest says nothing about its text, and a misspelt word no more than any rare one.
_COMMON_PIECES, _MOST_RARITY, _MOST_COUNT = 150, 3.0, 3
_HALVED_AFTER_WORDS, _COST_OF_A_WORD = 40, 0.3


class KeyPhrases:
    """The phrase of at most `most_words` in one sentence with the highest Σ (rarity * count / (1 + place / 40) - 0.3).

    A vocabulary is sorted by frequency, so by Zipf's law Σ log(rank) over a word's pieces tells how rare it is.
    """

    def __init__(self, pieces: Sequence[str], most_words: int) -> None:
        self._most_words = most_words
        self._opens = [piece.startswith(WORD_START) for piece in pieces]
        self._is_mark = [not piece.strip(WORD_START)[:1].isalnum() and piece != WORD_START for piece in pieces]
        self._log_rank = [
            math.log(number - UNKNOWN) if number > UNKNOWN and piece != LINE_BREAK_PIECE and _has_letter(piece) else 0.0
            for number, piece in enumerate(pieces)
        ]

    def __call__(self, example: Scored) -> Example:
        """The same tokens, divided into the phrase and what stands before and after it."""
        tokens = example.tokens
        start, end = self._best(tokens.tolist(), set(example.sentence_lengths.cumsum().tolist()))
        lengths = np.array([start, end - start, len(tokens) - end], np.int32)
        return Example(tokens, lengths[lengths > 0], {KEY_PHRASE: np.array([0.0, 1.0, 0.0])[lengths > 0]})

    def _best(self, tokens: list[int], sentence_ends: set[int]) -> tuple[int, int]:
        starts = [
            place
            for place, token in enumerate(tokens)
            if not place
            or place in sentence_ends
            or self._opens[token]
            or self._is_mark[token]
            or self._is_mark[tokens[place - 1]]
        ]
        ends = [*starts[1:], len(tokens)]
        words = [tuple(tokens[start:end]) for start, end in zip(starts, ends, strict=True)]
        counts = Counter(words)
        worth = {word: self._rarity(word) * min(count, _MOST_COUNT) for word, count in counts.items()}
        scores = [worth[word] / (1 + place / _HALVED_AFTER_WORDS) - _COST_OF_A_WORD for place, word in enumerate(words)]
        best = -math.inf, 0, 0
        for first in range(len(words)):
            total = 0.0
            for last in range(first, min(first + self._most_words, len(words))):
                if (total := total + scores[last]) > best[0]:
                    best = total, starts[first], ends[last]
                if ends[last] in sentence_ends:
                    break
        return best[1:]

    def _rarity(self, word: Sequence[int]) -> float:
        return min(max(sum(self._log_rank[token] for token in word) - math.log(_COMMON_PIECES), 0.0), _MOST_RARITY)


def _has_letter(piece: str) -> bool:
    return any(map(str.isalpha, piece))
