"""The part of a `ModelSpec` that all packed families share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from gapsum.io.model_source import local_folder
from gapsum.model.architecture import Architecture
from gapsum.model.memory import Footprint
from gapsum.model.packed.layers import recompute_blocks
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.packing import PackedBatch, packed_batches
from gapsum.model.pair import Pair
from gapsum.model.spec import ModelSpec
from gapsum.model.static_shape import Budget


@dataclass
class PackedSpec(ModelSpec):
    network_class: ClassVar[type[PackedNetwork]]

    shape: Architecture
    source: str | None = None
    dropout: float = 0.0
    label_smoothing: float = 0.0

    @abstractmethod
    def _weights_in(self, folder: str, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Those of a local transformers folder, by the names that `model` gives them."""

    def _new(self, device: str) -> PackedNetwork:
        with torch.device(device):
            return self.network_class(self.shape, self.dropout, self.label_smoothing)

    def network(self) -> PackedNetwork:
        model = self._new("meta" if self.source else "cpu")
        if self.source:
            model.load_state_dict(self._weights_in(local_folder(self.source, weights=True), model), assign=True)
        return model

    def to_train(self, *, resuming: bool, recompute: bool) -> PackedNetwork:
        model = self._new("meta").to_empty(device="cpu") if resuming else self.network()
        if recompute:
            recompute_blocks(model)
        return model

    def micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[PackedBatch]:
        return packed_batches(pairs, budget, self.shape.start_token)

    def training_flops(self, source: int, target: int) -> float:
        return self.shape.training_flops(source, target)

    def footprint(self, input_tokens: int) -> Footprint:
        return self.shape.footprint()
