"""A scored window of text: what sharding makes, a shard stores, and the loader masks."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

Strategy = Literal["random", "lead", "ind-orig", "ind-uniq", "seq-orig", "seq-uniq"]
ScoredStrategy = Literal["ind-orig", "ind-uniq", "seq-orig", "seq-uniq"]
SCORED_STRATEGIES: tuple[ScoredStrategy, ...] = get_args(ScoredStrategy)
# The name under which the scores of a user's --scorer are stored.
CUSTOM = "custom"


class Scored(Protocol):
    """What masking reads of an example. A shard's member offers the same without being decoded as a whole."""

    @property
    def tokens(self) -> NDArray[np.int32]: ...

    @property
    def sentence_lengths(self) -> NDArray[Any]: ...

    def priorities_by(self, strategy: str) -> NDArray[Any]: ...


@dataclass(frozen=True, slots=True)
class Example:
    # Token ids of all sentences, without the end token. A line break is the last token of the sentence before it.
    tokens: NDArray[np.int32]
    # Tokens in each sentence; each at least 1.
    sentence_lengths: NDArray[np.int32]
    # One float64 for each sentence, by strategy. The highest is the first gap, and on a tie the later sentence.
    # For ind-* it is the ROUGE-1 F1; for seq-* it is n for the first sentence chosen, down to 1 for the last.
    # For `custom` it is whatever the scorer gave.
    priorities: dict[str, NDArray[np.float64]]

    def priorities_by(self, strategy: str) -> NDArray[np.float64]:
        return self.priorities[strategy]

    def sentences(self) -> list[list[int]]:
        """The token ids of each sentence."""
        return [part.tolist() for part in np.split(self.tokens, self.sentence_lengths.cumsum()[:-1])]
