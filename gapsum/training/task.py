"""What the training loop needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.batches.static_shape import Budget
from gapsum.model.memory import Footprint
from gapsum.runtime.pulse import PULSE
from gapsum.training.distributed.world import World
from gapsum.training.optim.schedules import Schedule


@dataclass(frozen=True)
class Term:
    """A part of the loss: a sum, divided by a count over the whole global batch. The loss is Σ weight * term.

    One with the weight 0 is only logged.
    """

    name: str
    weight: float = 1.0


@dataclass(frozen=True)
class Group:
    parameters: dict[str, nn.Parameter]
    schedule: Schedule
    # The first group's rate is logged as `learning_rate`, and any other's as `NAME_learning_rate`.
    name: str = ""
    # A key of `optim.rules.OPTIMIZERS`. None is the run's --optimizer.
    optimizer: str | None = None


@dataclass(frozen=True)
class Work:
    """One rank's part of a step or of a validation."""

    # Each has `.size`, `.pinned()` and `.to(device)`, and the model maps it to a sum for each term.
    micro_batches: list[Any]
    # For each term, how many things those sums cover.
    divisors: tuple[int, ...]
    # Summed over the ranks and logged. Always the same keys, `tokens` among them.
    counts: dict[str, int]
    # Of the forward and backward passes over the real tokens.
    flops: float

    def pinned_for(self, device: torch.device) -> "Work":
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # A new thread would open a context on the first GPU.
            return replace(self, micro_batches=[batch.pinned() for batch in self.micro_batches])


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float]
    samples: list[dict[str, str]] = field(default_factory=list)
    # Ranks the checkpoints; lower is better. The same on all ranks.
    criterion: float | None = None


class Task(ABC):
    tokenizer_fingerprint: str
    footprint: Footprint
    validate_every: int
    # Where there are several, each is logged as `loss_NAME`.
    terms: tuple[Term, ...] = (Term("prediction"),)
    # The most tokens of a source and of a target.
    longest: tuple[int, int]
    # How many of the best checkpoints are kept and tested. With none, the last one is the result.
    keep_best: int = 0
    # Training ends after this many validations without a new best; 0 means never.
    patience: int = 0
    # Steps whose models are exported too.
    snapshots: tuple[int, ...] = ()

    def prepare(self, world: World, stop_requested: Callable[[], bool]) -> None:  # noqa: B027
        """Long work on the data, on all ranks, while their devices are still empty. Called at every start."""

    def introduce(self) -> None:  # noqa: B027
        """Tell the user about the data. Called on the first rank."""

    def place_in_data(self, step: int) -> dict[str, float]:
        """What is logged about it after a step: `epoch`, the examples so far over all that there are."""
        return {}

    @abstractmethod
    def build_model(self, resuming: bool) -> nn.Module:
        """On the CPU, in fp32. When resuming, a checkpoint will overwrite its weights and buffers."""

    @abstractmethod
    def groups(self, model: nn.Module) -> list[Group]: ...

    @abstractmethod
    def work(self, step: int, world: World, budget: Budget) -> Work:
        """This rank's part of the step's global batch, which depends on nothing but the seed and the step.

        It runs in a thread beside training, and so must not communicate.
        """

    def filler(self) -> Any:
        """A micro-batch with a loss of zero, for a rank that must keep pace with the others."""
        return PackedBatch.filler()

    @abstractmethod
    def validate(self, model: nn.Module, world: World, budget: Budget) -> Validation:
        """Called on all ranks, each with a whole model that needs no other rank."""

    def test(  # noqa: B027
        self, models: Iterator[tuple[int, nn.Module]], world: World, stop_requested: Callable[[], bool]
    ) -> None:
        """Score the finished run, on all ranks. `models` loads its best checkpoints in turn, each with its step."""

    def card_sections(self) -> dict[str, str]:
        """By title, what the model's card says after its origin."""
        return {}

    @abstractmethod
    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None: ...


def sums_and_divisors(model: nn.Module, work: Work, world: World) -> Tensor:
    """[2, terms], over all ranks, which must all call."""
    sums = torch.zeros(len(work.divisors), dtype=torch.float64)
    for batch in work.micro_batches:
        sums += model(batch.to(world.device)).cpu()
        PULSE.beat()
    return world.gather_numbers([*sums.tolist(), *work.divisors]).sum(0).view(2, -1)
