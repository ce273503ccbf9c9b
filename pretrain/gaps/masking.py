"""From a scored example to an input with gaps, and its target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gapsum.model.batches.pair import TokenizedPair, Tokens
from pretrain.gaps.counting import gap_counts, rank_order
from pretrain.gaps.example import Scored
from pretrain.gaps.phrases import KEY_PHRASE, KeyPhrases
from pretrain.gaps.segments import Segments
from tokenizer.ids import MASK_WORD, UNKNOWN
from tokenizer.special_tokens import PretrainingTokens, SpecialTokens

# The parts of a target, as `TokenizedPair.parts` numbers them from 1. A kept gap stays in the input too, so it can be
# copied.
GAP_PARTS = ("removed_gaps", "kept_gaps")

# A generator, and the state from which an example's draws go on.
_Paused = tuple[np.random.Generator, Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class MaskingObjective:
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
    pair: TokenizedPair
    gaps: int
    gaps_left_out: int  # chosen, but the target had no room
    cut_tokens: int


@dataclass(frozen=True)
class Gaps:
    """The gaps of several examples, whose sentences stand one example after another."""

    examples: Sequence[Scored]
    sentences: Segments
    # By sentence: its number of tokens, whether it is in the target, and whether it leaves the source.
    lengths: NDArray[np.int64]
    chosen: NDArray[np.bool_]
    hidden: NDArray[np.bool_]
    # By example: how many sentences were to be in the target, and the draws for masked words, if there are any.
    wanted: NDArray[np.int64]
    word_draws: Sequence[_Paused]

    def of(self, numbers: Sequence[int]) -> "Gaps":
        """Gives the gaps of these examples alone."""
        own = np.array(numbers, np.int64)
        sentences = Segments(self.sentences.counts[own])
        taken = sentences.spread(self.sentences.starts[own]) + sentences.places()
        return Gaps(
            examples=[self.examples[number] for number in numbers],
            sentences=sentences,
            lengths=self.lengths[taken],
            chosen=self.chosen[taken],
            hidden=self.hidden[taken],
            wanted=self.wanted[own],
            word_draws=[self.word_draws[number] for number in numbers] if self.word_draws else [],
        )

    def whole_sizes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Gives the tokens of each source and of each target, before they are cut and framed."""
        in_source = np.where(self.hidden, 1, self.lengths)
        return self.sentences.sums(in_source), self.sentences.sums(self.lengths * self.chosen)


@dataclass
class _Draws:
    """What is left to chance. A list has an entry for each example, or none if the objective needs no such draw."""

    ranking: list[NDArray[np.float64]] = field(default_factory=list)
    ratio: list[float] = field(default_factory=list)
    keeping: list[NDArray[np.float64]] = field(default_factory=list)
    words: list[_Paused] = field(default_factory=list)


class _Side:
    """The source or the target: its special tokens, and the room that they leave."""

    def __init__(self, frame: SpecialTokens, limit: int) -> None:
        self._around = np.array(frame.before, np.int64), np.array(frame.after, np.int64)
        self._added, self.room = len(frame), max(limit - len(frame), 1)

    def framed(self, tokens: Tokens, examples: Segments, *, with_zeros: bool = False) -> list[Tokens]:
        """Gives each example's tokens, cut to the room and with the special tokens around them."""
        before, after = (0 * it for it in self._around) if with_zeros else self._around
        return [np.concatenate([before, own[: self.room], after]) for own in examples.split(tokens)]

    def cut(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.maximum(lengths - self.room, 0)

    def framed_lengths(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.minimum(lengths, self.room) + self._added


class Masker:
    """It chooses the gaps of many examples at once, without their tokens. Any of them can then be masked."""

    def __init__(
        self,
        objective: MaskingObjective,
        word_starts: NDArray[np.bool_],
        pieces: Sequence[str] = (),
        marks: PretrainingTokens | None = None,
    ) -> None:
        """Only key phrases need the vocabulary's `pieces`."""
        self._objective, self._word_starts = objective, word_starts
        self.marks = marks = marks or PretrainingTokens()
        self._source, self._target = (
            _Side(marks.source, objective.input_tokens),
            _Side(marks.target, objective.target_tokens),
        )
        self._gap_marks = np.array(marks.gaps)
        self._phrases = KeyPhrases(pieces, objective.phrase_words) if objective.strategy == KEY_PHRASE else None
        self._has_gaps = objective.strategy != "none"
        # Of an example, over input and target together.
        self.most_tokens = objective.input_tokens + objective.target_tokens * self._has_gaps

    def __call__(self, example: Scored, windowed: bool, rng: np.random.Generator) -> Masked:
        """Masks a single example. For many, one call of `gaps` is faster."""
        return self.masked(self.gaps([example], [windowed], [rng]))[0]

    def gaps(
        self, examples: Sequence[Scored], windowed: Sequence[bool], generators: Iterable[np.random.Generator]
    ) -> Gaps:
        """A window gets the gaps that fit the target. A whole document gets all and is then cut, as in the original.

        Each example has its own draws. `generators` may give one object again and again, each time seeded anew.
        """
        if self._phrases:
            examples = [self._phrases(example) for example in examples]
        own_lengths = [example.sentence_lengths for example in examples]
        sentences, lengths = Segments(list(map(len, own_lengths))), _joined(own_lengths, np.int64)
        draws = self._draws(sentences.counts.tolist(), generators)
        wanted = self._wanted(sentences.counts, draws)
        chosen = hidden = np.zeros(len(lengths), bool)
        if self._has_gaps:
            # These have each example's sentences in the order of choice.
            ranked = sentences.grouped(rank_order(self._priorities(examples, sentences, draws)))
            rank, is_window = sentences.places(), sentences.spread(np.array(windowed, bool))
            overflows = (sentences.running_sums(lengths[ranked]) > self._target.room) & (rank > 0)
            chosen[ranked] = (rank < sentences.spread(wanted)) & ~(is_window & overflows)
        if draws.keeping:
            hidden = chosen & (_joined(draws.keeping, float) >= self._objective.kept_share)
        return Gaps(examples, sentences, lengths, chosen, hidden, wanted, draws.words)

    def sizes(self, gaps: Gaps) -> NDArray[np.int64]:
        """Gives a row for each example, with the lengths of the source and the target that `masked` makes."""
        sources, targets = gaps.whole_sizes()
        return np.column_stack([self._source.framed_lengths(sources), self._target.framed_lengths(targets)])

    def masked(self, gaps: Gaps) -> list[Masked]:
        """Makes the source and the target of each example."""
        lengths, chosen, hidden = gaps.lengths, gaps.chosen, gaps.hidden
        tokens = _joined([example.tokens for example in gaps.examples], np.int32)
        in_target, in_source = chosen.repeat(lengths), (~hidden).repeat(lengths)
        target_tokens, parts = tokens[in_target], (2 - hidden[chosen]).repeat(lengths[chosen])
        # The first token of a hidden sentence becomes its mark, and stays in the source.
        first_tokens, marks = Segments(lengths).starts[hidden], Segments(gaps.sentences.sums(hidden))
        tokens[first_tokens] = self._gap_marks.take(marks.places(), mode="clip")
        in_source[first_tokens] = True

        sources, targets = map(Segments, gaps.whole_sizes())
        sides = self._source.framed(tokens[in_source], sources), self._target.framed(target_tokens, targets)
        if self._has_gaps:
            framed_parts = self._target.framed(parts, targets, with_zeros=True)
            pairs = [
                TokenizedPair(source, target, parts=own)
                for source, target, own in zip(*sides, framed_parts, strict=True)
            ]
        else:
            pairs = list(map(TokenizedPair, *sides))
        if gaps.word_draws:
            outside_gaps = sources.split(~in_target[in_source])
            pairs = list(map(self._with_masked_words, pairs, outside_gaps, gaps.word_draws))

        counts = gaps.sentences.sums(chosen)
        left_out, cut = gaps.wanted - counts, self._source.cut(sources.counts) + self._target.cut(targets.counts)
        return list(map(Masked, pairs, counts.tolist(), left_out.tolist(), cut.tolist()))

    def _draws(self, counts: Sequence[int], generators: Iterable[np.random.Generator]) -> _Draws:
        """Draws for examples of so many sentences. Stored runs depend on the order of an example's draws."""
        objective, has_gaps, draws = self._objective, self._has_gaps, _Draws()
        has_noise = has_gaps and objective.score_noise and objective.strategy != "lead"
        has_range = has_gaps and len(objective.ratios) > 1 and not self._phrases
        for count, rng in zip(counts, generators, strict=True):
            if objective.strategy == "random":
                draws.ranking.append(rng.random(count))
            elif has_noise:
                draws.ranking.append(rng.standard_normal(count))
            if has_range:
                draws.ratio.append(rng.random())
            if has_gaps and objective.kept_share:
                draws.keeping.append(rng.random(count))
            if objective.word_mask_ratio or not has_gaps:
                draws.words.append((rng, rng.bit_generator.state))
        return draws

    def _wanted(self, counts: NDArray[np.int64], draws: _Draws) -> NDArray[np.int64]:
        """Gives the number of gaps for examples of so many sentences."""
        if not self._has_gaps:
            return np.zeros_like(counts)
        if self._phrases:
            return np.ones_like(counts)
        low, high = self._objective.ratios[0], self._objective.ratios[-1]
        return gap_counts(counts, low + (high - low) * np.array(draws.ratio) if draws.ratio else low)

    def _priorities(self, examples: Sequence[Scored], sentences: Segments, draws: _Draws) -> NDArray[Any]:
        strategy, noise = self._objective.strategy, self._objective.score_noise
        if strategy == "lead":
            return -sentences.places()
        if strategy == "random":
            return -_joined(draws.ranking, float)
        priorities = _joined([example.priorities_by(strategy) for example in examples], float)
        return priorities * (1 + noise * _joined(draws.ranking, float)) if noise else priorities

    def _with_masked_words(self, pair: TokenizedPair, free: NDArray[np.bool_], draws: _Paused) -> TokenizedPair:
        """Of the picked words, 80% become <mask_2>, 10% random tokens, and 10% stay. `free` marks who may be picked."""
        source, (rng, state) = pair.source, draws
        rng.bit_generator.state = state
        free = free[: len(source) - 1] if self._has_gaps else np.ones(len(source) - 1, bool)
        starts = self._word_starts[source[:-1]] | ~np.roll(free, 1)
        starts[0] = True
        word = starts.cumsum() - 1
        picked, fate = rng.random((2, word[-1] + 1))[:, word]
        positions = np.flatnonzero(free & (picked < self._objective.word_mask_ratio))
        labels, fate = source[positions], fate[positions]
        random_tokens = UNKNOWN + 1 + (rng.random(len(positions)) * (len(self._word_starts) - UNKNOWN - 1)).astype(int)
        source[positions] = np.where(fate < 0.8, MASK_WORD, np.where(fate < 0.9, random_tokens, labels))
        return TokenizedPair(source, pair.target, positions, labels, pair.parts)


def _joined(arrays: Sequence[NDArray[Any]], kind: DTypeLike) -> NDArray[Any]:
    return np.concatenate(arrays, dtype=kind) if arrays else np.empty(0, kind)
