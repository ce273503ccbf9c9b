"""Turns scored examples into pretraining pairs: a source with gaps, and the gap sentences as its target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gapsum.model.batches.pair import TokenizedPair, Tokens
from pretrain.gaps.example import Scored, gap_counts, rank_order
from pretrain.gaps.phrases import KEY_PHRASE, KeyPhrases
from pretrain.gaps.segments import Segments
from tokenizer.ids import MASK_WORD, UNKNOWN
from tokenizer.special_tokens import PretrainingTokens, SpecialTokens

# These are the parts of a target, which `TokenizedPair.parts` numbers from 1. A kept gap also stays in the source, so
# the model can copy it.
GAP_PARTS = ("removed_gaps", "kept_gaps")


@dataclass(frozen=True, kw_only=True)
class MaskingObjective:
    """Says how the gaps and the masked words of an example are chosen, and how long its two sides may be."""

    strategy: str
    ratios: tuple[float, ...]  # This is one gap ratio, or the two ends of a range from which each example draws.
    kept_share: float = 0.0
    score_noise: float = 0.0
    word_mask_ratio: float = 0.0
    phrase_words: int = 4
    input_tokens: int = 512
    target_tokens: int = 256


@dataclass(frozen=True)
class MaskedExample:
    """Holds the source and the target of one example, with counts for the run's metrics."""

    pair: TokenizedPair
    gaps: int
    gaps_left_out: int  # These were chosen, but the target had no room for them.
    cut_tokens: int


# This is a generator, and the state from which an example's draws continue.
_SavedGenerator = tuple[np.random.Generator, Mapping[str, Any]]


@dataclass(frozen=True)
class Gaps:
    """Holds the chosen gaps of several examples, whose sentences stand one example after another."""

    examples: Sequence[Scored]
    sentences: Segments
    # For each sentence, these hold its number of tokens, whether it is in the target, and whether it leaves the source.
    lengths: NDArray[np.int64]
    in_target: NDArray[np.bool_]
    removed: NDArray[np.bool_]
    # For each example, these hold how many gaps it should have, and the generator for its masked words, if it has any.
    wanted_counts: NDArray[np.int64]
    word_generators: Sequence[_SavedGenerator]

    def select(self, indexes: Sequence[int]) -> "Gaps":
        """Return the gaps of these examples alone."""
        example_indexes = np.array(indexes, np.int64)
        sentences = Segments(self.sentences.counts[example_indexes])
        sentence_indexes = sentences.repeat(self.sentences.starts[example_indexes]) + sentences.positions()
        return Gaps(
            examples=[self.examples[index] for index in indexes],
            sentences=sentences,
            lengths=self.lengths[sentence_indexes],
            in_target=self.in_target[sentence_indexes],
            removed=self.removed[sentence_indexes],
            wanted_counts=self.wanted_counts[example_indexes],
            word_generators=[self.word_generators[index] for index in indexes] if self.word_generators else [],
        )

    def uncut_lengths(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the length of each source and of each target, before they are cut and get their special tokens."""
        tokens_in_source = np.where(self.removed, 1, self.lengths)  # A removed sentence leaves one mask token.
        tokens_in_target = self.lengths * self.in_target
        return self.sentences.sums(tokens_in_source), self.sentences.sums(tokens_in_target)


@dataclass
class _RandomDraws:
    """Holds the examples' random numbers. A list is empty if the objective needs no such draw."""

    ranking: list[NDArray[np.float64]] = field(default_factory=list)
    ratio: list[float] = field(default_factory=list)
    keeping: list[NDArray[np.float64]] = field(default_factory=list)
    word_generators: list[_SavedGenerator] = field(default_factory=list)


class _Side:
    """Cuts sources, or targets, to their limit, and puts the special tokens around them."""

    def __init__(self, special_tokens: SpecialTokens, limit: int) -> None:
        self._before = np.array(special_tokens.before, np.int64)
        self._after = np.array(special_tokens.after, np.int64)
        self._first_ids = special_tokens.first_ids
        self._special_count = len(special_tokens)
        self.max_text_tokens = max(limit - len(special_tokens), 1)

    def finish(self, tokens: Tokens, examples: Segments, *, with_zeros: bool = False) -> list[Tokens]:
        """Return each example's tokens, cut to the limit and between the special tokens, or zeros in their place."""
        before, after = self._before, self._after
        if with_zeros:
            before, after = np.zeros_like(before), np.zeros_like(after)
        elif self._first_ids:
            starts = examples.starts[examples.counts > 0]
            tokens = tokens.copy()
            tokens[starts] = [self._first_ids.get(token, token) for token in tokens[starts].tolist()]
        return [np.concatenate([before, text[: self.max_text_tokens], after]) for text in examples.split(tokens)]

    def cut_counts(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return how many tokens `finish` cuts off texts of these lengths."""
        return np.maximum(lengths - self.max_text_tokens, 0)

    def final_lengths(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the lengths that `finish` gives texts of these lengths."""
        return np.minimum(lengths, self.max_text_tokens) + self._special_count


class Masker:
    """Masks many examples at once, in two stages.

    `choose_gaps` needs no tokens, and already gives each example's final size. So a rank can choose the gaps of many
    examples, take its share of them by their sizes, and `apply_gaps` only to that share.
    """

    def __init__(
        self,
        objective: MaskingObjective,
        word_starts: NDArray[np.bool_],
        pieces: Sequence[str] = (),
        marks: PretrainingTokens | None = None,
    ) -> None:
        """`word_starts` says which token ids start a word. Only key phrases need the vocabulary's `pieces`."""
        self._objective = objective
        self._word_starts = word_starts
        self.marks = marks or PretrainingTokens()
        self._source = _Side(self.marks.source, objective.input_tokens)
        self._target = _Side(self.marks.target, objective.target_tokens)
        self._gap_tokens = np.array(self.marks.gaps)
        self._phrases = KeyPhrases(pieces, objective.phrase_words) if objective.strategy == KEY_PHRASE else None
        self._has_gaps = objective.strategy != "none"
        # This is the limit of an example's source and target together.
        self.max_tokens = objective.input_tokens
        if self._has_gaps:
            self.max_tokens += objective.target_tokens

    def __call__(self, example: Scored, windowed: bool, rng: np.random.Generator) -> MaskedExample:
        """Mask a single example. For many examples, one call of each stage is faster."""
        return self.apply_gaps(self.choose_gaps([example], [windowed], [rng]))[0]

    def choose_gaps(
        self, examples: Sequence[Scored], windowed: Sequence[bool], generators: Iterable[np.random.Generator]
    ) -> Gaps:
        """Choose the sentences that go into each example's target, and those of them that leave its source.

        A window gets only the gaps that fit the target. A whole document gets all its gaps and is cut afterwards, as in
        PEGASUS. Each example has its own generator, but `generators` may yield one object that is seeded each time.
        """
        if self._phrases:
            examples = [self._phrases(example) for example in examples]
        lengths_by_example = [example.sentence_lengths for example in examples]
        sentences = Segments(list(map(len, lengths_by_example)))
        lengths = _concatenate(lengths_by_example, np.int64)
        draws = self._draw(sentences.counts.tolist(), generators)
        wanted_counts = self._wanted_counts(sentences.counts, draws)

        in_target = np.zeros(len(lengths), bool)
        if self._has_gaps:
            # The arrays in this block list each example's sentences in the order in which they are chosen.
            ranked = sentences.sort_by_segment(rank_order(self._priorities(examples, sentences, draws)))
            rank = sentences.positions()
            is_wanted = rank < sentences.repeat(wanted_counts)
            is_window = sentences.repeat(np.array(windowed, bool))
            overflows = (sentences.running_sums(lengths[ranked]) > self._target.max_text_tokens) & (rank > 0)
            in_target[ranked] = is_wanted & ~(is_window & overflows)
        removed = in_target
        if draws.keeping:
            removed = in_target & (_concatenate(draws.keeping, float) >= self._objective.kept_share)
        return Gaps(examples, sentences, lengths, in_target, removed, wanted_counts, draws.word_generators)

    def sizes(self, gaps: Gaps) -> NDArray[np.int64]:
        """Return a row for each example, with the lengths of the source and the target that `apply_gaps` makes."""
        sources, targets = gaps.uncut_lengths()
        return np.column_stack([self._source.final_lengths(sources), self._target.final_lengths(targets)])

    def apply_gaps(self, gaps: Gaps) -> list[MaskedExample]:
        """Build the source and the target of each example."""
        lengths, in_target, removed = gaps.lengths, gaps.in_target, gaps.removed
        tokens = _concatenate([example.tokens for example in gaps.examples], np.int32)
        is_target_token = in_target.repeat(lengths)
        is_source_token = (~removed).repeat(lengths)
        target_tokens = tokens[is_target_token]

        # The first token of a removed sentence is overwritten with its mask token, and stays in the source.
        mask_positions = Segments(lengths).starts[removed]
        gap_numbers = Segments(gaps.sentences.sums(removed)).positions()
        tokens[mask_positions] = self._gap_tokens.take(gap_numbers, mode="clip")
        is_source_token[mask_positions] = True

        source_segments, target_segments = map(Segments, gaps.uncut_lengths())
        sources = self._source.finish(tokens[is_source_token], source_segments)
        targets = self._target.finish(target_tokens, target_segments)
        if self._has_gaps:
            part_of_gap = 2 - removed[in_target]  # A removed gap is part 1 of GAP_PARTS, and a kept gap part 2.
            all_parts = self._target.finish(part_of_gap.repeat(lengths[in_target]), target_segments, with_zeros=True)
            pairs = [
                TokenizedPair(source, target, parts=parts)
                for source, target, parts in zip(sources, targets, all_parts, strict=True)
            ]
        else:
            pairs = list(map(TokenizedPair, sources, targets))
        if gaps.word_generators:
            outside_gaps = source_segments.split(~is_target_token[is_source_token])
            pairs = list(map(self._mask_words, pairs, outside_gaps, gaps.word_generators))

        chosen_counts = gaps.sentences.sums(in_target)
        left_out_counts = gaps.wanted_counts - chosen_counts
        cut_counts = self._source.cut_counts(source_segments.counts) + self._target.cut_counts(target_segments.counts)
        return list(map(MaskedExample, pairs, chosen_counts.tolist(), left_out_counts.tolist(), cut_counts.tolist()))

    def _draw(self, sentence_counts: Sequence[int], generators: Iterable[np.random.Generator]) -> _RandomDraws:
        """Draw each example's random numbers. Stored runs depend on the order of an example's draws."""
        objective, has_gaps = self._objective, self._has_gaps
        has_noise = has_gaps and objective.score_noise and objective.strategy != "lead"
        has_ratio_range = has_gaps and len(objective.ratios) > 1 and not self._phrases
        draws = _RandomDraws()
        for count, rng in zip(sentence_counts, generators, strict=True):
            if objective.strategy == "random":
                draws.ranking.append(rng.random(count))
            elif has_noise:
                draws.ranking.append(rng.standard_normal(count))
            if has_ratio_range:
                draws.ratio.append(rng.random())
            if has_gaps and objective.kept_share:
                draws.keeping.append(rng.random(count))
            if objective.word_mask_ratio or not has_gaps:
                draws.word_generators.append((rng, rng.bit_generator.state))
        return draws

    def _wanted_counts(self, sentence_counts: NDArray[np.int64], draws: _RandomDraws) -> NDArray[np.int64]:
        """Return how many gaps each example should have."""
        if not self._has_gaps:
            return np.zeros_like(sentence_counts)
        if self._phrases:
            return np.ones_like(sentence_counts)
        low, high = self._objective.ratios[0], self._objective.ratios[-1]
        if not draws.ratio:
            return gap_counts(sentence_counts, low)
        return gap_counts(sentence_counts, low + (high - low) * np.array(draws.ratio))

    def _priorities(self, examples: Sequence[Scored], sentences: Segments, draws: _RandomDraws) -> NDArray[Any]:
        """Return each sentence's priority under the objective's strategy. The highest becomes a gap first."""
        strategy, noise = self._objective.strategy, self._objective.score_noise
        if strategy == "lead":
            return -sentences.positions()
        if strategy == "random":
            return -_concatenate(draws.ranking, float)
        priorities = _concatenate([example.priorities_by(strategy) for example in examples], float)
        if noise:
            return priorities * (1 + noise * _concatenate(draws.ranking, float))
        return priorities

    def _mask_words(
        self, pair: TokenizedPair, outside_gaps: NDArray[np.bool_], generator: _SavedGenerator
    ) -> TokenizedPair:
        """Pick whole words outside the gaps of a source, and mask them as BERT does.

        Of the picked words, 80% become <mask_2>, 10% become random tokens, and 10% stay as they are.
        """
        rng, state = generator
        rng.bit_generator.state = state
        source = pair.source
        text_length = len(source) - 1  # The end token is never masked.
        may_pick = outside_gaps[:text_length] if self._has_gaps else np.ones(text_length, bool)

        follows_gap = ~np.roll(may_pick, 1)
        starts_word = self._word_starts[source[:-1]] | follows_gap
        starts_word[0] = True
        word_of_token = starts_word.cumsum() - 1
        # Each word draws two numbers, which all its tokens share.
        pick_draws, action_draws = rng.random((2, word_of_token[-1] + 1))[:, word_of_token]

        positions = np.flatnonzero(may_pick & (pick_draws < self._objective.word_mask_ratio))
        labels, actions = source[positions], action_draws[positions]
        first_ordinary_token = UNKNOWN + 1
        ordinary_token_count = len(self._word_starts) - first_ordinary_token
        random_tokens = first_ordinary_token + (rng.random(len(positions)) * ordinary_token_count).astype(int)
        random_or_unchanged = np.where(actions < 0.9, random_tokens, labels)
        source[positions] = np.where(actions < 0.8, MASK_WORD, random_or_unchanged)
        return TokenizedPair(source, pair.target, positions, labels, pair.parts)


def _concatenate(arrays: Sequence[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
    """Concatenate arrays, of which there may be none."""
    return np.concatenate(arrays, dtype=dtype) if arrays else np.empty(0, dtype)
