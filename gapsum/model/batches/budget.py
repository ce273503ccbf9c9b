"""A `MicroBatchBudget` limits the size of micro-batches, and a `StaticShape` gives them all the same size.

Compiled kernels and CUDA graphs work for one set of tensor shapes. So a run that uses them chooses a static shape
before its first step, fills each micro-batch with examples as far as they fit, and pads the rest with dummy examples.

This module needs no torch.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gapsum.model.batches.pair import TokenizedPair

# The token counts of a shape are multiples of this.
_ALIGNMENT = 64
# An example that fits the rest of a micro-batch is looked for among this many in each queue.
_LOOK_AHEAD = 64
# Where a rank needs several micro-batches for a step, about this many tokens stay unused on each side of each one.
_UNUSED_TOKENS = 64
# These safety margins are tried, in standard deviations above a rank's mean load.
_MARGINS = np.arange(0, 6, 0.25)


class _RankLoad(NamedTuple):
    """A load counts what one rank trains on in one step."""

    source_tokens: float
    target_tokens: float
    masked_tokens: float
    examples: float


@dataclass(frozen=True)
class StaticShape:
    """A static shape gives the sizes of all tensors in a micro-batch, including their padding."""

    # These three count tokens.
    source: int
    target: int
    masked: int
    examples: int
    # No example is longer than these, whether it is real or padding.
    longest_source: int
    longest_target: int

    @classmethod
    def for_rank_loads(
        cls, max_tokens: int, sampled_loads: Sequence[Sequence[int]], ranks: int, longest: tuple[int, int]
    ) -> Self | None:
        """Return the shape with which a step is fastest, or None if `max_tokens` has no room for the longest example.

        Each sampled load counts the source tokens, target tokens, masked tokens and examples of one rank in one step.
        `longest` holds the limits on the length of a source and of a target.

        The shape leaves a margin above the mean load. A wide margin costs padding in every step. With a narrow one,
        some rank often overflows, and all ranks then wait for its extra micro-batch.
        """
        mean, deviation = np.mean(sampled_loads, axis=0), np.std(sampled_loads, axis=0)
        best_shape, best_cost = None, math.inf
        for margin in _MARGINS:
            solution = cls._smallest_for(_RankLoad(*(mean + margin * deviation)), max_tokens, *longest)
            if solution is None:
                continue
            shape, micro_batches = solution
            # Either side of any rank can overflow.
            overflow_probability = 1 - statistics.NormalDist().cdf(margin) ** (2 * ranks)
            expected_tokens = (shape.source + shape.target) * (micro_batches + overflow_probability)
            if expected_tokens < best_cost:
                best_shape, best_cost = shape, expected_tokens
        return best_shape

    @classmethod
    def _smallest_for(
        cls, load: _RankLoad, max_tokens: int, longest_source: int, longest_target: int
    ) -> tuple[Self, int] | None:
        """Return the smallest shape that holds the load in the fewest micro-batches, and the number of those."""

        def padding_examples(source: int, target: int) -> int:
            return _examples_to_hold(source, target, longest_source, longest_target)

        fewest = max(int((load.source_tokens + load.target_tokens) // max_tokens), 1)
        for micro_batches in range(fewest, int(load.examples) + 2):
            unused = _UNUSED_TOKENS if micro_batches > 1 else 0
            real_source = max(load.source_tokens / micro_batches + unused, longest_source)
            real_target = max(load.target_tokens / micro_batches + unused, longest_target)
            # Each padding example needs a token on both sides. Their number follows from the final sizes, which are
            # not known yet, and so are overestimated here.
            reserved = padding_examples(int(1.1 * real_source) + _ALIGNMENT, int(1.1 * real_target) + _ALIGNMENT)
            source, target = _round_up(real_source + reserved), _round_up(real_target + reserved)
            if source + target <= max_tokens:
                masked = _round_up(1.1 * (load.masked_tokens / micro_batches))
                real_examples = int(1.5 * (load.examples / micro_batches)) + 8
                examples = real_examples + padding_examples(source, target)
                return cls(source, target, masked, examples, longest_source, longest_target), micro_batches
        return None

    def group(self, pairs: Sequence[TokenizedPair]) -> Iterator[tuple[list[TokenizedPair], bool]]:
        """Split examples into micro-batches, and yield each with whether it fits this shape.

        One that does not fit is a single example, which has more masked tokens than the shape has room for.
        """
        source_heavy: collections.deque[TokenizedPair] = collections.deque()
        target_heavy: collections.deque[TokenizedPair] = collections.deque()
        for pair in pairs:
            if self._is_target_heavy(len(pair.source), len(pair.target)):
                target_heavy.append(pair)
            else:
                source_heavy.append(pair)

        while source_heavy or target_heavy:
            group = self._take_group(source_heavy, target_heavy)
            if group:
                yield group, True
            else:
                queue = source_heavy if source_heavy else target_heavy
                yield [queue.popleft()], False

    def _is_target_heavy(self, source_tokens: int, target_tokens: int) -> bool:
        """Return whether there are more target tokens per source token than in this shape."""
        return target_tokens * self.source > source_tokens * self.target

    def _take_group(
        self, source_heavy: collections.deque[TokenizedPair], target_heavy: collections.deque[TokenizedPair]
    ) -> list[TokenizedPair]:
        """Remove the examples of one micro-batch from the two queues, and return them."""
        # Each padding example needs a token on both sides.
        reserved = _examples_to_hold(self.source, self.target, self.longest_source, self.longest_target)
        free_source, free_target, free_masked = self.source - reserved, self.target - reserved, self.masked
        group: list[TokenizedPair] = []
        while len(group) < self.examples - reserved:
            # Preferring examples that are heavy on the emptier side makes both sides fill up together.
            if self._is_target_heavy(free_source, free_target):
                queues = target_heavy, source_heavy
            else:
                queues = source_heavy, target_heavy
            pair = _pop_first_that_fits(queues, free_source, free_target, free_masked)
            if pair is None:
                break
            group.append(pair)
            free_source -= len(pair.source)
            free_target -= len(pair.target)
            free_masked -= len(pair.masked_labels)
        return group

    def padding_examples(self, pairs: Sequence[TokenizedPair]) -> list[TokenizedPair]:
        """Return dummy examples that take up the tokens that `pairs` leave free.

        The padding must form examples, since attention is undefined for a token that belongs to none.
        """
        free_source = self.source - sum(len(pair.source) for pair in pairs)
        free_target = self.target - sum(len(pair.target) for pair in pairs)
        count = _examples_to_hold(free_source, free_target, self.longest_source, self.longest_target)
        sources = np.array_split(np.zeros(free_source, np.int64), count)
        targets = np.array_split(np.zeros(free_target, np.int64), count)
        return [TokenizedPair(source, target) for source, target in zip(sources, targets, strict=True)]


@dataclass(frozen=True)
class MicroBatchBudget:
    """A micro-batch may have this many source and target `tokens`. With a `shape`, packed ones are all padded to it."""

    tokens: int
    shape: StaticShape | None = None


UNLIMITED = MicroBatchBudget(10**12)


def _pop_first_that_fits(
    queues: Sequence[collections.deque[TokenizedPair]], max_source: int, max_target: int, max_masked: int
) -> TokenizedPair | None:
    """Remove and return the first example near the front of a queue that keeps to these numbers of tokens."""
    for queue in queues:
        for index, pair in enumerate(itertools.islice(queue, _LOOK_AHEAD)):
            fits = len(pair.source) <= max_source and len(pair.target) <= max_target
            if fits and len(pair.masked_labels) <= max_masked:
                del queue[index]
                return pair
    return None


def _examples_to_hold(source_tokens: int, target_tokens: int, longest_source: int, longest_target: int) -> int:
    """Return how many examples it takes to hold these tokens, if none may be longer than the limits."""
    return max(math.ceil(source_tokens / longest_source), math.ceil(target_tokens / longest_target))


def _round_up(tokens: float) -> int:
    return math.ceil(tokens / _ALIGNMENT) * _ALIGNMENT
