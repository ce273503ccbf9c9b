"""Micro-batches of one fixed shape, for compiled kernels and CUDA graphs. Needs no torch."""

import collections
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gapsum.model.batches.pair import Pair

_MULTIPLE = 64
# How far ahead to look for an example that fits what is left.
_LOOK_AHEAD = 64
# Of each side, where a share is cut into several passes: what is left when no example fits any more.
_UNFILLED = 64


@dataclass(frozen=True)
class StaticShape:
    source: int
    target: int
    masked: int
    examples: int
    longest_source: int
    longest_target: int

    @classmethod
    def for_shares(
        cls, budget: int, shares: Sequence[Sequence[int]], ranks: int, longest: tuple[int, int]
    ) -> Self | None:
        """The shape in which a step takes least time. None where the budget is too small for the longest example.

        `shares` is a sample of what a rank gets in a step: rows of source tokens, target tokens, masked words and
        examples. A margin costs padding in every step, and a share beyond it costs all ranks one more pass.
        """
        mean, spread = np.mean(shares, axis=0), np.std(shares, axis=0)
        options = []
        for margin in np.arange(0, 6, 0.25):
            if found := cls._holding(mean + margin * spread, budget, longest):
                shape, passes = found
                overflows = 1 - statistics.NormalDist().cdf(margin) ** (2 * ranks)
                options.append(((shape.source + shape.target) * (passes + overflows), shape))
        return min(options, key=lambda option: option[0])[1] if options else None

    @classmethod
    def _holding(cls, share: np.ndarray, budget: int, longest: tuple[int, int]) -> tuple[Self, int] | None:
        """The smallest shape that takes this share in the fewest passes, and their number."""
        for passes in range(max(int(share[:2].sum() // budget), 1), int(share[3]) + 2):
            each = share / passes
            sides = np.maximum(each[:2] + _UNFILLED * (passes > 1), longest)
            fillers = cls._most_fillers(int(1.1 * sides[0]) + _MULTIPLE, int(1.1 * sides[1]) + _MULTIPLE, *longest)
            source, target = map(_rounded_up, sides + fillers)
            if source + target <= budget:
                examples = int(1.5 * each[3]) + 8 + cls._most_fillers(source, target, *longest)
                return cls(source, target, _rounded_up(1.1 * each[2]), examples, *longest), passes
        return None

    @staticmethod
    def _most_fillers(source: int, target: int, longest_source: int, longest_target: int) -> int:
        return max(-(-source // longest_source), -(-target // longest_target))

    def fill(self, pairs: Sequence[Pair]) -> Iterator[tuple[list[Pair], bool]]:
        """Groups, each with whether it fits. One that does not is a single example."""
        # Taking from the side that lags fills both sides together.
        queues: tuple[collections.deque[Pair], ...] = (collections.deque(), collections.deque())
        for pair in pairs:
            queues[len(pair.target) * self.source > len(pair.source) * self.target].append(pair)
        while queues[0] or queues[1]:
            group = self._take(queues)
            if group:
                yield group, True
            else:  # It has more masked words than there is room for.
                yield [(queues[0] or queues[1]).popleft()], False

    def _take(self, queues: Sequence[collections.deque[Pair]]) -> list[Pair]:
        # Every filler needs a token on each side.
        spare = self._most_fillers(self.source, self.target, self.longest_source, self.longest_target)
        source, target, masked = self.source - spare, self.target - spare, self.masked
        group: list[Pair] = []
        while len(group) < self.examples - spare:
            lagging = target * self.source > source * self.target
            fitting = (
                (queue, index)
                for queue in (queues[lagging], queues[not lagging])
                for index, pair in enumerate(itertools.islice(queue, _LOOK_AHEAD))
                if len(pair.source) <= source and len(pair.target) <= target and len(pair.masked_labels) <= masked
            )
            if (found := next(fitting, None)) is None:
                break
            group.append(pair := found[0][found[1]])
            del found[0][found[1]]
            source, target, masked = (
                source - len(pair.source),
                target - len(pair.target),
                masked - len(pair.masked_labels),
            )
        return group

    def fillers(self, pairs: Sequence[Pair]) -> list[Pair]:
        """Examples of padding that take up the rest. Attention is undefined for a token outside all examples."""
        source = self.source - sum(len(pair.source) for pair in pairs)
        target = self.target - sum(len(pair.target) for pair in pairs)
        count = self._most_fillers(source, target, self.longest_source, self.longest_target)
        sides = (np.array_split(np.zeros(tokens, np.int64), count) for tokens in (source, target))
        return [Pair(*parts) for parts in zip(*sides, strict=True)]


@dataclass(frozen=True)
class Budget:
    """How large a micro-batch may be. With a `shape`, packed ones are all filled up to it."""

    tokens: int
    shape: StaticShape | None = None


UNLIMITED = Budget(10**12)


def _rounded_up(size: float) -> int:
    return int(-(-size // _MULTIPLE) * _MULTIPLE)
