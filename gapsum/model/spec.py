"""What a model family gives to training and decoding. `family.py` has the table of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.chunking import Chunking
from gapsum.model.batches.packing import Packed, PackedBatch
from gapsum.model.batches.pair import Pair, Tokens
from gapsum.model.batches.static_shape import Budget
from gapsum.model.memory import Footprint
from gapsum.model.search.beams import Steps

# For decoding. A CPU is as fast on this many tokens as on more, and small groups need little padding.
_ENCODED_AT_ONCE = {"cpu": 768, "cuda": 16_384}


class Network(nn.Module, ABC):
    """An encoder-decoder with its weights."""

    # With n, the loss is followed by its sums over the tokens of `parts` 1 to n, which have no gradient.
    loss_parts = 0
    chunking: Chunking | None = None
    # For an encoder in which padding changes the result, which would then depend on the rest of the batch.
    encodes_documents_alone = False

    def forward(self, batch: PackedBatch) -> Tensor:
        """The loss, summed over a micro-batch of its `ModelSpec`."""
        total, each = self.losses(batch)
        if not self.loss_parts:
            return total
        chosen = batch.parts == torch.arange(1, self.loss_parts + 1, device=each.device)[:, None]
        return torch.cat([total[None], (each[: len(batch.parts)] * chosen).sum(1)])

    @abstractmethod
    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """The summed loss, and each label's without a gradient. Outside training that is minus its log probability."""

    @abstractmethod
    def encode(self, source: Packed) -> Tensor:
        """[tokens, hidden], with each example read whole."""

    def adaptable_layers(self) -> list[str]:
        """Return the names of the linear layers that LoRA adapts."""
        return [name for name, module in self.named_modules() if isinstance(module, nn.Linear)]

    def memory_of(self, source: Packed) -> Tensor:
        """[tokens, hidden]: what the decoder attends to."""
        if not self.chunking or source.longest <= self.chunking.tokens:
            return self.encode(source)
        chunks, kept = self.chunking.chunks(source)
        return self.encode(chunks).index_select(0, kept)

    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> Steps:
        """Its decoder, before the first token of these documents' summaries."""
        device = next(self.parameters()).device
        fitting = _ENCODED_AT_ONCE[device.type] // max(map(len, sources))
        at_once = 1 if self.encodes_documents_alone else max(fitting, 1)
        groups = (Packed.of(sources[start : start + at_once]) for start in range(0, len(sources), at_once))
        memory = torch.cat([self.memory_of(group.to(device)) for group in groups])
        return self._steps(Packed.of(sources).to(device), memory)

    @abstractmethod
    def _steps(self, source: Packed, memory: Tensor) -> Steps: ...

    @abstractmethod
    def cached_numbers(self) -> int:
        """The decoder's keys and values for one token."""


class ModelSpec(ABC):
    """One model of a family, apart from its weights.

    `Family.spec` makes it from a shape, the model whose weights it starts from, the dropout, the label smoothing, and
    the number of that model's decoder layers to keep.
    """

    @abstractmethod
    def network(self) -> Network:
        """On the CPU, in fp32: new, or with the weights that it starts from."""

    @abstractmethod
    def to_train(self, *, resuming: bool, recompute: bool) -> Network:
        """When resuming it may be left empty, for a checkpoint to fill. `recompute` is activation checkpointing."""

    @abstractmethod
    def transformers_name(self, name: str) -> str:
        """Of one of the network's tensors."""

    @abstractmethod
    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """As a stock transformers model. Call this last: it ends with the config, so a folder that has one is whole."""

    @abstractmethod
    def micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[PackedBatch]: ...

    @abstractmethod
    def training_flops(self, source: int, target: int) -> float:
        """For one example of these lengths."""

    @abstractmethod
    def footprint(self, input_tokens: int) -> Footprint: ...
