"""The interface between the training loop and what it trains. Pretraining and fine-tuning each implement `Task`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import MemoryFootprint
from gapsum.runtime.pulse import PULSE
from gapsum.training.distributed.world import World
from gapsum.training.optim.schedules import LearningRateSchedule


@dataclass(frozen=True)
class LossTerm:
    """One term of the loss: a sum that the model returns, divided by a count over the whole global batch.

    The loss is the weighted sum of its terms. A term with the weight 0 is only logged.
    """

    name: str
    weight: float = 1.0


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that share an optimizer and a learning rate schedule."""

    parameters: dict[str, nn.Parameter]
    schedule: LearningRateSchedule
    # The first group's learning rate is logged as `learning_rate`, and any other's as `NAME_learning_rate`.
    name: str = ""
    # A key of `engines.engine.OPTIMIZERS`. None means the run's --optimizer.
    optimizer: str | None = None


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a global batch, or of the validation examples, cut into micro-batches on the host."""

    # Each has `.size`, `.pinned()` and `.to(device)`. Calling the model on one returns a sum for each term of the loss.
    micro_batches: list[Any]
    # For each term of the loss, how many items its sums cover on this rank, such as the number of target tokens.
    divisors: tuple[int, ...]
    # These are summed over the ranks and logged. The keys are always the same, and `tokens` is one of them.
    counts: dict[str, int]
    # The FLOPs of the forward and backward passes over the real tokens, for the MFU.
    flops: float

    def pinned_for(self, device: torch.device) -> "RankBatch":
        """Return the batch in pinned memory if the device is a GPU, so that copying it there does not block."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # Otherwise the loader's thread would open a context on the first GPU.
            return replace(self, micro_batches=[micro_batch.pinned() for micro_batch in self.micro_batches])


@dataclass(frozen=True)
class ValidationResult:
    """The result of one validation. The scores and the criterion must be the same on all ranks."""

    # These are logged by name. The divergence check reads `validation_loss`.
    scores: dict[str, float]
    # Example outputs for the log, each as a few named texts. Only those of the first rank are used.
    samples: list[dict[str, str]] = field(default_factory=list)
    # The number that ranks the checkpoints; lower is better. None leaves them unranked.
    criterion: float | None = None


class Task(ABC):
    """Gives the training loop a model, its parameter groups, the batches, and a way to validate and export.

    The model computes the loss: `model(micro_batch)` returns one sum for each of `terms`.

    Every rank has its own task. Each time a run starts or resumes, the methods are called in this order:

        set-up    `prepare`, `introduce`
        restore   `build_model`, `parameter_groups`; then `card_sections` and `export`, for the run's model template
        tune      `load_batch`, for the first few steps, to choose the size of a micro-batch
        train     `load_batch` for every step, `filler` where needed, `data_progress` for every logged step, and
                  `validate` every `validate_every` steps and after the last
        test      `test`
        finish    `card_sections`, `export`
    """

    # A checkpoint that was trained with another tokenizer is refused.
    tokenizer_fingerprint: str
    # The model's memory needs, from which the ZeRO stage and the size of a micro-batch follow.
    footprint: MemoryFootprint
    # The most tokens that a source and a target can have. A compiled micro-batch must have room for both.
    longest: tuple[int, int]
    # The terms of the loss. Where there are several, each is logged as `loss_NAME`.
    terms: tuple[LossTerm, ...] = (LossTerm("prediction"),)
    # The number of steps between validations.
    validate_every: int
    # How many of the best checkpoints are kept and tested. With 0, the last checkpoint is the result.
    keep_best: int = 0
    # Training ends early after this many validations without a new best. With 0 it never does.
    patience: int = 0
    # The steps whose models are exported beside the final one.
    snapshots: tuple[int, ...] = ()

    # Set-up

    def prepare(self, world: World, stop_requested: Callable[[], bool]) -> None:  # noqa: B027
        """Do any long work on the data. All ranks call this, while their devices are still empty."""

    def introduce(self) -> None:  # noqa: B027
        """Tell the user about the data. Only the first rank calls this."""

    # Restore

    @abstractmethod
    def build_model(self, resuming: bool) -> nn.Module:
        """Return the model, on the CPU and in fp32. When `resuming`, a checkpoint will overwrite its tensors."""

    @abstractmethod
    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Return the parameters to train, in groups with their learning rate schedules.

        An `InverseSqrtSchedule` is a proposal: `--schedule` may replace its shape, and keeps its peak and warm-up.
        """

    # Train

    @abstractmethod
    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        """Load this rank's part of a step's global batch, in micro-batches that fit the budget.

        Steps count from 1. The global batch must depend only on the seed and the step, so that a run can resume on any
        number of ranks. This runs in a thread beside training, so it must not communicate with other ranks.
        """

    def filler(self) -> Any:
        """Return a micro-batch whose loss is zero. A rank with too few micro-batches runs these in their place."""
        return PackedBatch.filler()

    def data_progress(self, step: int) -> dict[str, float]:
        """Return the metrics that say how far a step is through the data, such as `epoch`, which may be a fraction."""
        return {}

    @abstractmethod
    def validate(self, model: nn.Module, world: World, budget: MicroBatchBudget) -> ValidationResult:
        """Score the model on the validation data.

        All ranks call this. Each has a whole model in evaluation mode, which it can run without the other ranks.
        """

    # Test and finish

    def test(  # noqa: B027
        self, models: Iterator[tuple[int, nn.Module]], world: World, stop_requested: Callable[[], bool]
    ) -> None:
        """Score the finished run. All ranks call this; `models` loads each best checkpoint in turn, with its step."""

    def card_sections(self) -> dict[str, str]:
        """Return the sections of the model card that follow the model's origin, by title."""
        return {}

    def card_languages(self) -> list[str]:
        """Return the codes of the languages that the model is trained on, for the metadata of its card."""
        return []

    @abstractmethod
    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        """Write a checkpoint's weights into `folder` as a usable model. Only the first rank calls this.

        For the model template, `weights` are placeholders of one number each, and with LoRA there are none. So this may
        rename, repeat and leave out weights, and must not otherwise depend on their shapes or values.
        """


def sum_losses_over_ranks(model: nn.Module, batch: RankBatch, world: World) -> Tensor:
    """Run the model on every rank's batch, and return the sums of the loss and their divisors, as [2, terms].

    Both are added up over the ranks, which must all call this. It serves a task's `validate`.
    """
    loss_sums = torch.zeros(len(batch.divisors), dtype=torch.float64)
    for micro_batch in batch.micro_batches:
        loss_sums += model(micro_batch.to(world.device)).cpu()
        PULSE.beat()
    by_rank = world.gather_numbers([*loss_sums.tolist(), *batch.divisors])
    return by_rank.sum(0).view(2, -1)
