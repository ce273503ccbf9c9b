"""A training example as token ids. Needs no torch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.integer[Any]]


def _no_tokens() -> Tokens:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Pair:
    """One training example. Both sides include their end token."""

    source: Tokens
    target: Tokens
    # Source positions at which the encoder predicts a masked token, and those tokens.
    masked_positions: Tokens = field(default_factory=_no_tokens)
    masked_labels: Tokens = field(default_factory=_no_tokens)
    # For each target token, the part of the loss that it is reported under: from 1, or 0 for none. May be empty.
    parts: Tokens = field(default_factory=_no_tokens)
