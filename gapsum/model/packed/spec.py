"""`PackedSpec` is the part of a `ModelSpec` that gapsum's own families share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gapsum.io.models.model_source import local_folder, read_config
from gapsum.model.architecture import Architecture
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import PackedBatch, packed_batches
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.memory import MemoryFootprint
from gapsum.model.packed.layers import enable_checkpointing
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.shrinking import shrink_decoder
from gapsum.model.spec import ModelSpec


@dataclass
class PackedSpec(ModelSpec):
    """This spec builds a `PackedNetwork`. A family's subclass maps its weights to and from a transformers folder."""

    network_class: ClassVar[type[PackedNetwork]]

    # These are the arguments of `Family.spec`.
    architecture: Architecture
    pretrained: str | None = None
    dropout: float = 0.0
    label_smoothing: float = 0.0
    decoder_layers: int | None = None

    def network(self) -> PackedNetwork:
        """Return the network on the CPU and in fp32, with the pretrained weights or else newly initialized."""
        if not self.pretrained:
            return self._build(self.architecture, "cpu")
        network = self._build(self.architecture, "meta")
        network.load_state_dict(self._pretrained_weights(self.pretrained, network), assign=True)
        return network

    def network_for_training(self, *, resuming: bool, recompute: bool) -> PackedNetwork:
        """Return the network to train. When resuming, its weights are left uninitialized for the checkpoint."""
        network = self._build(self.architecture, "meta").to_empty(device="cpu") if resuming else self.network()
        if recompute:
            enable_checkpointing(network)
        return network

    def _build(self, architecture: Architecture, device: str) -> PackedNetwork:
        with torch.device(device):
            return self.network_class(architecture, self.dropout, self.label_smoothing)

    def _pretrained_weights(self, pretrained: str, network: PackedNetwork) -> dict[str, Tensor]:
        """Return the state dict that `network` starts from, without the decoder layers that it does not keep."""
        folder = local_folder(pretrained, weights=True)
        if not self.decoder_layers:
            return self._read_weights(folder, network)
        teacher_depth = self.architecture.from_config(read_config(folder, pretrained), pretrained).decoder_layers
        teacher = self._build(dataclasses.replace(self.architecture, decoder_layers=teacher_depth), "meta")
        return shrink_decoder(self._read_weights(folder, teacher), teacher_depth, self.decoder_layers)

    @abstractmethod
    def _read_weights(self, folder: str, network: PackedNetwork) -> dict[str, Tensor]:
        """Return the weights in a local transformers folder as a state dict for `network`."""

    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[PackedBatch]:
        """Split the examples into packed micro-batches that keep to the budget."""
        return packed_batches(pairs, budget, self.architecture.start_token)

    def training_flops(self, source_length: int, target_length: int) -> float:
        """Return the FLOPs of the forward and the backward pass for one example."""
        return self.architecture.training_flops(source_length, target_length)

    def footprint(self, input_tokens: int) -> MemoryFootprint:
        """Return the architecture's footprint, which takes the sources' length from its `positions`."""
        return self.architecture.footprint()
