"""The part of a `ModelSpec` that all packed families share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from gapsum.io.model_source import local_folder, read_config
from gapsum.model.architecture import Architecture
from gapsum.model.batches.packing import PackedBatch, packed_batches
from gapsum.model.batches.pair import Pair
from gapsum.model.batches.static_shape import Budget
from gapsum.model.memory import Footprint
from gapsum.model.packed.layers import recompute_blocks
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.shrinking import with_decoder_layers
from gapsum.model.spec import ModelSpec


@dataclass
class PackedSpec(ModelSpec):
    network_class: ClassVar[type[PackedNetwork]]

    shape: Architecture
    source: str | None = None
    dropout: float = 0.0
    label_smoothing: float = 0.0
    decoder_layers: int | None = None

    @abstractmethod
    def _weights_in(self, folder: str, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Those of a local transformers folder, by the names that `model` gives them."""

    def _new(self, device: str) -> PackedNetwork:
        with torch.device(device):
            return self.network_class(self.shape, self.dropout, self.label_smoothing)

    def network(self) -> PackedNetwork:
        model = self._new("meta" if self.source else "cpu")
        if self.source:
            model.load_state_dict(self._first_weights(self.source, model), assign=True)
        return model

    def _first_weights(self, source: str, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        folder = local_folder(source, weights=True)
        if not self.decoder_layers:
            return self._weights_in(folder, model)
        have = self.shape.from_config(read_config(folder, source), source).decoder_layers
        whole = replace(self, shape=replace(self.shape, decoder_layers=have))
        return with_decoder_layers(self._weights_in(folder, whole._new("meta")), have, self.decoder_layers)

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
