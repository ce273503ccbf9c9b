"""What commands tell `gapsum plan` about their work. Needs no torch."""

from dataclasses import dataclass, field

from gapsum.model.architecture import Architecture
from gapsum.training.settings import TrainingSettings

# The mean source and target tokens of an example from C4.
C4_LENGTHS = 214, 126
# The fewest examples that a team of pretraining ranks deals out among itself. Fewer would vary too much in their
# sum, and more would keep the loader too long.
TEAM_EXAMPLES = 384


def bucket_numbers(ranks: int) -> int:
    """Return how many gradients are reduced in one collective. Up to 256 ranks that is four encoder blocks of `large`.

    Each collective passes every rank of the ring in turn, however small it is, so more ranks need fewer of them.
    """
    return max(ranks, 256) * (192 << 10)


@dataclass(frozen=True)
class ShardingCost:
    text_bytes: float
    stored_bytes: float
    tokens: float
    core_hours: float
    assumption: str


@dataclass(frozen=True)
class TrainingCost:
    settings: TrainingSettings
    shape: Architecture
    examples_by_step: int
    # Means for an example.
    source_tokens: float
    target_tokens: float
    assumption: str


Cost = ShardingCost | TrainingCost


@dataclass
class Planned:
    """What earlier stages will have made, by absolute folder, since it cannot be looked at yet."""

    embedding_rows: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, Architecture] = field(default_factory=dict)
