"""From a scored example to an input with gaps, and its target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gapsum.model.pair import Pair, Tokens
from pretrain.gaps.counting import gap_count, rank_order
from pretrain.gaps.example import Example
from pretrain.gaps.phrases import KEY_PHRASE, KeyPhrases
from tokenizer.ids import MASK_WORD, UNKNOWN
from tokenizer.special_tokens import Frame, Marks

# The parts of a target, as `Pair.parts` numbers them from 1. A kept gap stays in the input too, so it can be copied.
GAP_PARTS = ("removed_gaps", "kept_gaps")


@dataclass(frozen=True, kw_only=True)
class Objective:
    strategy: str
    ratios: tuple[float, ...]  # one, or the two ends of a range
    kept_share: float = 0.0
    score_noise: float = 0.0
    word_mask_ratio: float = 0.0
    phrase_words: int = 4
    input_tokens: int = 512
    target_tokens: int = 256


@dataclass(frozen=True)
class Masked:
    pair: Pair
    gaps: int
    gaps_left_out: int  # chosen, but the target had no room
    cut_tokens: int


class _Side:
    """The source or the target: its special tokens, and the room that they leave."""

    def __init__(self, frame: Frame, limit: int) -> None:
        self._around = np.array(frame.before, np.int64), np.array(frame.after, np.int64)
        self.added, self.room = len(frame), max(limit - len(frame), 1)

    def framed(self, tokens: Tokens, *, with_zeros: bool = False) -> Tokens:
        before, after = (0 * it for it in self._around) if with_zeros else self._around
        return np.concatenate([before, tokens[: self.room], after])


class Masker:
    def __init__(
        self,
        objective: Objective,
        word_starts: NDArray[np.bool_],
        pieces: Sequence[str] = (),
        marks: Marks | None = None,
    ) -> None:
        """Only key phrases need the vocabulary's `pieces`."""
        self._objective, self._word_starts = objective, word_starts
        self.marks = marks = marks or Marks()
        self._source, self._target = (
            _Side(marks.source, objective.input_tokens),
            _Side(marks.target, objective.target_tokens),
        )
        self._gap_marks = np.array(marks.gaps)
        self._phrases = KeyPhrases(pieces, objective.phrase_words) if objective.strategy == KEY_PHRASE else None
        # Of an example, over input and target together.
        self.most_tokens = objective.input_tokens + objective.target_tokens * (objective.strategy != "none")

    def __call__(self, example: Example, windowed: bool, rng: np.random.Generator) -> Masked:
        """A whole document, as opposed to a window, gets all its gaps and is then cut, as in the original."""
        example = self._divided(example)
        objective, lengths = self._objective, example.sentence_lengths
        if objective.strategy == "none":
            source, target = self._source.framed(example.tokens), self._target.framed(example.tokens[:0])
            pair = self._with_masked_words(Pair(source, target), np.ones(len(source) - 1, bool), rng)
            return Masked(pair, 0, 0, len(example.tokens) + 1 - len(source))
        chosen, hidden, gaps, wanted = self._gaps(example, windowed, rng)
        in_target, in_source = chosen.repeat(lengths), (~hidden).repeat(lengths)
        marks = (lengths.cumsum() - lengths)[hidden]
        marked = example.tokens.copy()
        marked[marks] = self._gap_marks.take(np.arange(len(marks)), mode="clip")
        in_source[marks] = True
        whole_source, whole_target = marked[in_source], example.tokens[in_target]
        source, target = self._source.framed(whole_source), self._target.framed(whole_target)
        cut = max(len(whole_source) - self._source.room, 0) + max(len(whole_target) - self._target.room, 0)
        parts = (2 - hidden[chosen]).repeat(lengths[chosen])
        pair = Pair(source, target, parts=self._target.framed(parts, with_zeros=True))
        if objective.word_mask_ratio:
            pair = self._with_masked_words(pair, ~in_target[in_source][: len(source) - 1], rng)
        return Masked(pair, gaps, wanted - gaps, cut)

    def sizes(self, example: Example, windowed: bool, rng: np.random.Generator) -> tuple[int, int]:
        """The lengths of the source and the target that a call with the same draws gives, in less time."""
        example = self._divided(example)
        objective, lengths = self._objective, example.sentence_lengths
        source, target = len(example.tokens), 0
        if objective.strategy != "none":
            chosen, hidden, _, _ = self._gaps(example, windowed, rng)
            masked = lengths[hidden].tolist()
            source, target = source - sum(masked) + len(masked), sum(lengths[chosen].tolist())
        return min(source, self._source.room) + self._source.added, min(target, self._target.room) + self._target.added

    def _divided(self, example: Example) -> Example:
        return self._phrases(example) if self._phrases else example

    def _gaps(
        self, example: Example, windowed: bool, rng: np.random.Generator
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_], int, int]:
        """Which sentences are in the target, and which leave the source; how many the former are, and were to be."""
        objective, lengths = self._objective, example.sentence_lengths
        ranked = self._ranked(example, rng)
        gaps = wanted = ranked[: 1 if self._phrases else gap_count(len(lengths), self._ratio(rng))]
        if windowed:
            gaps = wanted[: max(1, int(lengths[wanted].cumsum().searchsorted(self._target.room + 1)))]
        chosen = np.zeros(len(lengths), bool)
        chosen[gaps] = True
        hidden = chosen & (rng.random(len(lengths)) >= objective.kept_share) if objective.kept_share else chosen
        return chosen, hidden, len(gaps), len(wanted)

    def _ratio(self, rng: np.random.Generator) -> float:
        ratios = self._objective.ratios
        return ratios[0] if len(ratios) == 1 else ratios[0] + (ratios[1] - ratios[0]) * rng.random()

    def _ranked(self, example: Example, rng: np.random.Generator) -> Tokens:
        strategy, noise, count = self._objective.strategy, self._objective.score_noise, len(example.sentence_lengths)
        if strategy == "lead":
            return np.arange(count)
        if strategy == "random":
            return rng.random(count).argsort()
        priorities = example.priorities[strategy]
        return rank_order(priorities * (1 + noise * rng.standard_normal(count)) if noise else priorities)

    def _with_masked_words(self, pair: Pair, free: NDArray[np.bool_], rng: np.random.Generator) -> Pair:
        """Of the picked words, 80% become <mask_2>, 10% random tokens, and 10% stay. `free` marks who may be picked."""
        source = pair.source
        starts = self._word_starts[source[:-1]] | ~np.roll(free, 1)
        starts[0] = True
        word = starts.cumsum() - 1
        picked, fate = rng.random((2, word[-1] + 1))[:, word]
        positions = np.flatnonzero(free & (picked < self._objective.word_mask_ratio))
        labels, fate = source[positions], fate[positions]
        random_tokens = UNKNOWN + 1 + (rng.random(len(positions)) * (len(self._word_starts) - UNKNOWN - 1)).astype(int)
        source[positions] = np.where(fate < 0.8, MASK_WORD, np.where(fate < 0.9, random_tokens, labels))
        return Pair(source, pair.target, positions, labels, pair.parts)
