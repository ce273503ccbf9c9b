"""Defines a scored window of text, and how its scores decide the gaps.

Sharding makes such examples, a shard stores them, and the loader masks them.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

Strategy = Literal["random", "lead", "ind-orig", "ind-uniq", "seq-orig", "seq-uniq"]
ScoredStrategy = Literal["ind-orig", "ind-uniq", "seq-orig", "seq-uniq"]
SCORED_STRATEGIES: tuple[ScoredStrategy, ...] = get_args(ScoredStrategy)
# The scores of a user's --scorer are stored under this name.
CUSTOM = "custom"
# A product such as 100 * 0.29 falls short of its true value by a few parts in 10^16.
_ROUNDING_ALLOWANCE = 1 + 1e-12


class Scored(Protocol):
    """Offers what masking reads of an example. A shard's member offers this without being decoded as a whole."""

    @property
    def tokens(self) -> NDArray[np.int32]: ...

    @property
    def sentence_lengths(self) -> NDArray[Any]: ...

    def priorities_by(self, strategy: str) -> NDArray[Any]: ...


@dataclass(frozen=True, slots=True)
class Example:
    """Holds the tokens of one window, its division into sentences, and each sentence's priority as a gap."""

    # These are the ids of all sentences, without the end token. A line break is the last token of its sentence.
    tokens: NDArray[np.int32]
    # This is the number of tokens in each sentence, which is at least 1.
    sentence_lengths: NDArray[np.int32]
    # Each strategy gives each sentence a priority. The highest is the first gap, and on a tie the later sentence.
    # For ind-* it is the ROUGE-1 F1; for seq-* it is n for the first sentence chosen, down to 1 for the last.
    # For `custom` it is whatever the scorer gave.
    priorities: dict[str, NDArray[np.float64]]

    def priorities_by(self, strategy: str) -> NDArray[np.float64]:
        """Return each sentence's priority under a stored strategy."""
        return self.priorities[strategy]

    def sentences(self) -> list[list[int]]:
        """Return the token ids of each sentence."""
        return [part.tolist() for part in np.split(self.tokens, self.sentence_lengths.cumsum()[:-1])]


def gap_count(sentences: int, ratio: float) -> int:
    """Return how many of n sentences become gaps: min(n, max(1, floor(n * ratio)))."""
    return int(gap_counts(np.array(sentences), ratio))


def gap_counts(sentences: NDArray[np.int64], ratios: float | NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the `gap_count` of each example."""
    rounded_down = (sentences * ratios * _ROUNDING_ALLOWANCE).astype(np.int64)
    return np.minimum(sentences, np.maximum(1, rounded_down))


def rank_order(priorities: ArrayLike) -> NDArray[np.intp]:
    """Return the sentences' indexes from the highest priority to the lowest. On a tie the later sentence is first."""
    return np.argsort(priorities, kind="stable")[::-1]
