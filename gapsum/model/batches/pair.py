"""A `TokenizedPair` is one training example as token ids. Data loaders import this module, so it needs no torch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.integer[Any]]


def _no_tokens() -> Tokens:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class TokenizedPair:
    """A pair holds the source and the target of one training example. Both include their end token."""

    source: Tokens
    target: Tokens
    # For masked language modelling, the encoder must predict `masked_labels` at these positions of the source.
    masked_positions: Tokens = field(default_factory=_no_tokens)
    masked_labels: Tokens = field(default_factory=_no_tokens)
    # Each target token's loss is also reported under this numbered part: from 1, or 0 for none. This may be empty.
    parts: Tokens = field(default_factory=_no_tokens)
