"""What a model family gives to training and decoding. `family.py` has the table of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.memory import Footprint
from gapsum.model.pair import Pair, Tokens
from gapsum.model.search.beams import Steps
from gapsum.model.static_shape import Budget


class Network(nn.Module, ABC):
    """An encoder-decoder with its weights."""

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """The loss, summed over a micro-batch of its `ModelSpec`."""

    @abstractmethod
    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> Steps:
        """Its decoder, before the first token of these documents' summaries."""

    @abstractmethod
    def cached_numbers(self) -> int:
        """The decoder's keys and values for one token."""


class ModelSpec(ABC):
    """One model of a family, apart from its weights.

    `Family.spec` makes it from a shape, the model whose weights it starts from, the dropout and the label smoothing.
    """

    @abstractmethod
    def network(self) -> Network:
        """On the CPU, in fp32: new, or with the weights that it starts from."""

    @abstractmethod
    def to_train(self, *, resuming: bool, recompute: bool) -> Network:
        """When resuming it may be left empty, for a checkpoint to fill. `recompute` is activation checkpointing."""

    @abstractmethod
    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """As a stock transformers model. Call this last: it ends with the config, so a folder that has one is whole."""

    @abstractmethod
    def micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[Any]: ...

    @abstractmethod
    def filler(self) -> Any:
        """A micro-batch whose loss and gradients are zero."""

    @abstractmethod
    def training_flops(self, source: int, target: int) -> float:
        """For one example of these lengths."""

    @abstractmethod
    def footprint(self, input_tokens: int) -> Footprint: ...
