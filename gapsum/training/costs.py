"""Defines the estimates that commands give to `gapsum plan`, and the constants that it shares with training.

This module needs no torch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gapsum.io import storage
from gapsum.model.architecture import Architecture
from gapsum.model.checkpoints.source import run_and_step
from gapsum.training.settings import TrainingSettings

# The mean source and target tokens of an example from C4.
C4_LENGTHS = 214, 126
# The rows of the paper's embedding matrix, which stand in for a tokenizer of unknown size.
PAPER_EMBEDDING_ROWS = 96_103
# Pretraining ranks form teams, each of which reads at least so many examples and divides them by their tokens.
# With fewer, the teams' token counts would vary too much, and with more, loading would take too long.
TEAM_EXAMPLES = 384
# After so many repeats, one more is worth 1/e of new text. Muennighoff and others (2023) fitted this on decoders.
REPEAT_DECAY = 15.387756
# Further epochs teach next to nothing, and get a warning.
MAX_EPOCHS = 40


def discounted(count: float, decay: float) -> float:
    """Return what `count` copies of something are worth, if each after the first is worth exponentially less."""
    if count <= 1:
        return count
    return 1 + decay * (1 - math.exp(-(count - 1) / decay))


def worth_of_epochs(epochs: float) -> float:
    """Return what the tokens of so many epochs are worth, as a share of as many new tokens."""
    return discounted(epochs, REPEAT_DECAY) / epochs if epochs else 1.0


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
class TrainingCorpus:
    """Describes one of the shard folders from which a run draws its examples."""

    path: str
    examples: int
    # Its share of the examples that the run trains on.
    share: float
    # True if the shards do not exist yet, so that `examples` comes from the size of the text.
    is_estimate: bool = False

    def epochs(self, trained_examples: float) -> float:
        """Return how often a run that trains on so many examples in all passes over this corpus."""
        return trained_examples * self.share / self.examples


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
    # A pretraining run's shard folders, if the sizes of all are known.
    corpora: Sequence[TrainingCorpus] = ()
    # The steps that a branch copies from its origin, which cost it nothing.
    start_step: int = 0

    @property
    def steps(self) -> int:
        """Return the number of steps that the run takes itself."""
        return max(self.settings.steps - self.start_step, 0)


Cost = ShardingCost | TrainingCost


class PlannedShards(NamedTuple):
    """Estimates what a shard folder will hold."""

    examples: int
    # An example's mean length, as a share of that of an example from C4 in the default window.
    relative_length: float


@dataclass
class PlannedOutputs:
    """Records what earlier stages will write, by absolute folder, since later stages cannot look at it yet."""

    # For tokenizers and shards, the rows of a model's embedding matrix.
    embedding_rows: dict[str, int] = field(default_factory=dict)
    # For runs, the model's architecture.
    shapes: dict[str, Architecture] = field(default_factory=dict)
    # For pretraining runs, the resolved settings, which their branches inherit.
    runs: dict[str, Any] = field(default_factory=dict)
    # For corpora, the bytes of their text.
    text_bytes: dict[str, float] = field(default_factory=dict)
    shards: dict[str, PlannedShards] = field(default_factory=dict)

    def shape_of(self, model: str) -> Architecture | None:
        """Return the architecture of a planned run, or of one of its checkpoints or snapshots. Else return None."""
        path = storage.absolute(model)
        run, _ = run_and_step(path) or (path, None)
        return self.shapes.get(run)


# What `gapsum plan --hours` and a command's `recommend` tell each other


class StepPrice(NamedTuple):
    """Says what one step of a run takes on some hardware."""

    device_hours: float
    fits_in_memory: bool


@dataclass(frozen=True)
class Budget:
    """Holds the device-hours that a run may take, and the prices of the hardware."""

    # The reserve has been taken off these.
    device_hours: float
    ranks: int
    on_cpu: bool
    price: Callable[[TrainingCost], StepPrice]
    price_on_one_device: Callable[[TrainingCost], StepPrice]
    # The values of `plan`'s flags of these names.
    ladder: str | None = None
    vocab_size: int | None = None


@dataclass(frozen=True)
class SizedRun:
    """Describes the longest useful run that a budget buys at one size. The fields are keys of `gapsum plan --json`."""

    width: int
    parameters: int
    non_embedding_parameters: int
    batch_size: int
    steps: int
    # These count the sources and the targets.
    tokens: float
    # These are of the corpus that is repeated most.
    epochs: float
    device_hours: float
    predicted_loss: float | None = None
    # The reason not to choose this run, if there is one.
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    """Holds the run that a command recommends for a budget. A command line is the words that follow `gapsum`."""

    run: SizedRun
    learning_rate: float
    # What keeps the run from being larger or longer.
    limit: Literal["budget", "corpus", "flags"]
    # The run and its neighbours, by size, and the law that predicted their losses.
    sizes: Sequence[SizedRun]
    law: Literal["published", "ladder"] | None
    # The command lines that prepare the data, and last the one that trains.
    commands: Sequence[Sequence[str]]
    # Sentences on this choice, and on the method behind it.
    notes: Sequence[str]
    assumptions: Sequence[str]
    # The command line of a ladder that would test the choice, and what it costs.
    ladder_command: Sequence[str] | None = None
    ladder_device_hours: float | None = None
    # With a ladder, the run's `parameters` and `tokens` as multiples of the largest that were measured.
    extrapolation: dict[str, float] | None = None
