"""A kind of summarizer, as fine-tuning sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import nn

from finetune.data.dataset import LabelledExample
from finetune.models.summary import Summary
from finetune.training.settings import FinetuneSettings
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import UNLIMITED, MicroBatchBudget
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import MemoryFootprint
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.task import ParameterGroup, RankBatch


class System(ABC):
    settings: FinetuneSettings
    tokenizer_fingerprint: str
    footprint: MemoryFootprint
    longest_validation_interval = 1000

    @abstractmethod
    def build_model(self, resuming: bool) -> nn.Module: ...

    def fitting_warmup(self) -> int:
        return min(self.settings.steps // 10, 10_000)

    def groups(self, model: nn.Module, warmup: int) -> list[ParameterGroup]:
        return [
            ParameterGroup(dict(model.named_parameters()), InverseSqrtSchedule(self.settings.learning_rate, warmup))
        ]

    @abstractmethod
    def work(self, examples: Sequence[LabelledExample], budget: MicroBatchBudget) -> RankBatch:
        """Its counts are `tokens`, `cut_inputs` and `cut_targets`."""

    def count_cut(self, examples: Sequence[LabelledExample]) -> tuple[int, int]:
        """How many inputs and targets are over their limits."""
        counts = self.work(examples, UNLIMITED).counts
        return counts["cut_inputs"], counts["cut_targets"]

    def count_unknown(self, examples: Sequence[LabelledExample]) -> int:
        """How many targets hold a character that the vocabulary lacks."""
        return 0

    def filler(self) -> PackedBatch:
        return PackedBatch.filler()

    @abstractmethod
    def predict(self, model: nn.Module, documents: Iterable[str]) -> Iterator[Summary]: ...

    def oracle(self, example: LabelledExample) -> Summary | None:
        """For an extractive system, the sentences that it is trained to choose."""
        return None

    def use(self) -> str:
        """For the model's card."""
        return "`gapsum summarize FOLDER FILE`. transformers has no class for this system."

    @abstractmethod
    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None: ...
