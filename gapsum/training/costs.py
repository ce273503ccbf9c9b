"""Defines the estimates that commands give to `gapsum plan`, and the constants that it shares with training.

This module needs no torch.
"""

from dataclasses import dataclass, field
from typing import Any

from gapsum.model.architecture import Architecture
from gapsum.training.settings import TrainingSettings

# The mean source and target tokens of an example from C4.
C4_LENGTHS = 214, 126
# The rows of the paper's embedding matrix, which stand in for a tokenizer of unknown size.
PAPER_EMBEDDING_ROWS = 96_103
# Pretraining ranks form teams, each of which reads at least so many examples and divides them by their tokens.
# With fewer, the teams' token counts would vary too much, and with more, loading would take too long.
TEAM_EXAMPLES = 384


def gradient_bucket_size(ranks: int) -> int:
    """Return how many gradient elements one collective reduces. Up to 256 ranks that is four encoder blocks of `large`.

    Each collective passes every rank of the ring in turn, however small it is, so more ranks need larger buckets.
    """
    return max(ranks, 256) * (192 << 10)


@dataclass(frozen=True)
class ShardingCost:
    """Estimates the size and the work of one `gapsum shard`."""

    text_bytes: float
    stored_bytes: float
    tokens: float
    core_hours: float
    # A sentence for the plan's list of assumptions.
    assumption: str


@dataclass(frozen=True)
class TrainingCost:
    """Describes the work of one training run, from which `gapsum plan` works out its memory and time."""

    settings: TrainingSettings
    shape: Architecture
    examples_by_step: int
    # The mean lengths of an example.
    source_tokens: float
    target_tokens: float
    # A sentence for the plan's list of assumptions.
    assumption: str
    # False for a model that is never compiled, whatever the settings say.
    can_compile: bool = True
    # For a run that divides a batch among its ranks by tokens, the tokens of the longest possible example.
    # None for a run that divides a batch by examples.
    longest_example: int | None = None
    # The steps that a branch copies from its origin, which cost it nothing.
    start_step: int = 0

    @property
    def steps(self) -> int:
        """Return the number of steps that the run takes itself."""
        return max(self.settings.steps - self.start_step, 0)


Cost = ShardingCost | TrainingCost


@dataclass
class PlannedOutputs:
    """Records what earlier stages will write, by absolute folder, since later stages cannot look at it yet."""

    # For tokenizers and shards, the rows of a model's embedding matrix.
    embedding_rows: dict[str, int] = field(default_factory=dict)
    # For runs and snapshots, the model's architecture.
    shapes: dict[str, Architecture] = field(default_factory=dict)
    # For pretraining runs, the resolved settings, which their branches inherit.
    runs: dict[str, Any] = field(default_factory=dict)
