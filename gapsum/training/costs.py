"""What commands tell `gapsum plan` about their work. Needs no torch."""

from dataclasses import dataclass, field

from gapsum.model.architecture import Architecture
from gapsum.training.settings import TrainingSettings

# The fewest examples that a team of pretraining ranks deals out among itself. Fewer would vary too much in their
# sum, and more would keep the loader too long.
TEAM_EXAMPLES = 384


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
