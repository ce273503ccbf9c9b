"""Chooses a key phrase as the gap, for summaries much shorter than a sentence, such as titles and subject lines."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pretrain.gaps.example import Example, Scored
from tokenizer.ids import LINE_BREAK_PIECE, UNKNOWN, WORD_START

KEY_PHRASE = "key-phrase"
# A word that is as common as this many pieces says nothing about its text.
_COMMON_PIECES = 150
# The limit on rarity makes a misspelt word worth no more than any rare one.
_MAX_RARITY = 3.0
_MAX_COUNT = 3
_HALVED_AFTER_WORDS = 40
_COST_PER_WORD = 0.3


class KeyPhrases:
    """Finds an example's key phrase: the run of at most `max_words` in one sentence whose scores have the highest sum.

    A word's score is rarity * count / (1 + position / 40) - 0.3. A vocabulary is sorted by frequency, so by Zipf's law
    the sum of log(rank) over a word's pieces tells how rare the word is.
    """

    def __init__(self, pieces: Sequence[str], max_words: int) -> None:
        self._max_words = max_words
        self._starts_word = [piece.startswith(WORD_START) for piece in pieces]
        self._is_punctuation = [not piece.strip(WORD_START)[:1].isalnum() and piece != WORD_START for piece in pieces]
        self._log_rank = [_log_rank(token, piece) for token, piece in enumerate(pieces)]

    def __call__(self, example: Scored) -> Example:
        """Return the same tokens as up to three "sentences": the text before the phrase, the phrase, and the rest."""
        tokens = example.tokens
        sentence_ends = set(example.sentence_lengths.cumsum().tolist())
        start, end = self._find_phrase(tokens.tolist(), sentence_ends)
        lengths = np.array([start, end - start, len(tokens) - end], np.int32)
        priorities = np.array([0.0, 1.0, 0.0])
        has_tokens = lengths > 0
        return Example(tokens, lengths[has_tokens], {KEY_PHRASE: priorities[has_tokens]})

    def _find_phrase(self, tokens: list[int], sentence_ends: set[int]) -> tuple[int, int]:
        """Return the start and the end of the best phrase among the tokens."""
        starts = self._word_starts(tokens, sentence_ends)
        ends = [*starts[1:], len(tokens)]
        scores = self._score_words([tuple(tokens[start:end]) for start, end in zip(starts, ends, strict=True)])
        best_score, best_span = -math.inf, (0, 0)
        for first in range(len(scores)):
            phrase_score = 0.0
            for last in range(first, min(first + self._max_words, len(scores))):
                phrase_score += scores[last]
                if phrase_score > best_score:
                    best_score, best_span = phrase_score, (starts[first], ends[last])
                if ends[last] in sentence_ends:
                    break
        return best_span

    def _word_starts(self, tokens: list[int], sentence_ends: set[int]) -> list[int]:
        """Return the positions at which words start. A punctuation mark is a word of its own."""
        return [
            position
            for position, token in enumerate(tokens)
            if position == 0
            or position in sentence_ends
            or self._starts_word[token]
            or self._is_punctuation[token]
            or self._is_punctuation[tokens[position - 1]]
        ]

    def _score_words(self, words: list[tuple[int, ...]]) -> list[float]:
        """Return each word's score. A word scores more if it is rare, often repeated here, and early."""
        values = {word: self._rarity(word) * min(count, _MAX_COUNT) for word, count in Counter(words).items()}
        return [
            values[word] / (1 + position / _HALVED_AFTER_WORDS) - _COST_PER_WORD for position, word in enumerate(words)
        ]

    def _rarity(self, word: Sequence[int]) -> float:
        """Return how rare a word is in general, from 0 to `_MAX_RARITY`."""
        rarity = sum(self._log_rank[token] for token in word) - math.log(_COMMON_PIECES)
        return min(max(rarity, 0.0), _MAX_RARITY)


def _log_rank(token: int, piece: str) -> float:
    """Return the logarithm of a piece's rank by frequency, or 0 for a special token or a piece without letters."""
    if token <= UNKNOWN or piece == LINE_BREAK_PIECE or not any(map(str.isalpha, piece)):
        return 0.0
    return math.log(token - UNKNOWN)
