"""An encoder-decoder over packed batches, with one table for its inputs and its logits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.architecture import Architecture
from gapsum.model.batches.packing import IGNORED, Packed, PackedBatch
from gapsum.model.losses.cross_entropy import summed_loss
from gapsum.model.ops.autocast import compute_type
from gapsum.model.ops.main_grad import look_up
from gapsum.model.packed.stepwise import Cache, PackedSteps
from gapsum.model.spec import Network
from gapsum.model.weights import hold_frozen_weights_as_buffers


class PackedNetwork(Network):
    # A family's stacks. Each has `layers`, which are `PackedBlock`s. The decoder has `step`, too.
    encoder: Any
    decoder: Any
    reads_source_from_table = True

    def __init__(self, shape: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.shape, self.dropout, self.label_smoothing = shape, dropout, label_smoothing
        # Owned by the root module, so that ZeRO-3 has it gathered both for the look-up and for the loss.
        self.embedding = nn.Parameter(torch.empty(shape.rows, shape.hidden))
        # The fast paths, which the `Tuner` chooses.
        self.fused_attention = False
        self.compiled = False
        self.encoder_only = False

    @property
    def takes_static_batches(self) -> bool:
        """Whether all of its pass can work on a `StaticShape`. Another kind of encoder pads, and chunks vary."""
        return self.reads_source_from_table and not self.chunking

    def twin(self, shape: Architecture) -> "PackedNetwork":
        """A new network of another shape that runs the same kernels."""
        return type(self)(shape, label_smoothing=self.label_smoothing)

    def train_encoder_only(self) -> None:
        """For word masking alone. The decoder's own weights stay as they are, and are saved with the rest."""
        self.encoder_only = True
        # ZeRO-3 would wait for a pass through every block that holds a shared module.
        shared = set(self.encoder.modules())
        for owner in (self.decoder, *self.decoder.layers):
            for name in [name for name, module in owner.named_children() if module in shared]:
                delattr(owner, name)
        self.decoder.requires_grad_(False)
        hold_frozen_weights_as_buffers(self)

    def embed(self, tokens: Tensor) -> Tensor:
        # As in transformers, the padding row, which starts the decoder, learns from the loss alone.
        vectors = look_up(tokens, self.embedding, padding_token=0)
        vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
        return vectors * self.shape.hidden**0.5 if self.shape.scale_embedding else vectors

    def logits_bias(self) -> Tensor | None:
        return None

    def cached_numbers(self) -> int:
        return 2 * self.shape.decoder_layers * self.shape.hidden

    def _steps(self, source: Packed, memory: Tensor) -> PackedSteps:
        return PackedSteps(self.decoder.layers, source, memory, self._next_logits)

    def _next_logits(self, tokens: Tensor, position: int, caches: Sequence[Cache]) -> Tensor:
        states = self.decoder.step(self.embed(tokens), position, caches)
        return functional.linear(states, self.embedding, self.logits_bias())

    def encode(self, source: Packed) -> Tensor:
        return self.encoder(self.embed(source.tokens), source, self.dropout * self.training)

    def states(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """The encoder's and the decoder's outputs, each [tokens, hidden]."""
        sources, targets = self._sides(batch)
        encoded, target = self._encoded_and_embedded(sources, targets)
        memory = encoded.to(compute_type(self.embedding))
        return encoded, self.decoder(target, targets, self.dropout * self.training, memory, sources)

    def _encoded_and_embedded(self, sources: Packed, targets: Packed) -> tuple[Tensor, Tensor]:
        if self.chunking or not self.reads_source_from_table:
            return self.memory_of(sources), self.embed(targets.tokens)
        # One look-up for both sides, since without a `main_grad` each has a gradient as large as the table.
        sides = sources.tokens, targets.tokens
        source, target = self.embed(torch.cat(sides)).split([len(side) for side in sides])
        return self.encoder(source, sources, self.dropout * self.training), target

    def _sides(self, batch: PackedBatch) -> tuple[Packed, Packed]:
        paths: dict[str, Any] = {"fused_attention": self.fused_attention, "compiled": self._compiles(batch)}
        return dataclasses.replace(batch.source, **paths), dataclasses.replace(batch.target, **paths)

    def _compiles(self, batch: PackedBatch) -> bool:
        return self.compiled and self.training and batch.static

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Of the target tokens, and then of the masked source tokens."""
        if self.encoder_only:
            encoded = self.encode(self._sides(batch)[0])
            # One row without a label, so that a batch with nothing masked has a loss too.
            states, labels = encoded[:1], torch.full_like(batch.labels[:1], IGNORED)
        else:
            (encoded, states), labels = self.states(batch), batch.labels
        if len(batch.masked_labels):
            states = torch.cat([states, encoded[batch.masked_positions]])
            labels = torch.cat([labels, batch.masked_labels])
        smoothing = self.label_smoothing if self.training else 0.0
        if batch.objective:
            return batch.objective(states, self.embedding, labels, smoothing, self.logits_bias())
        return summed_loss(states, self.embedding, labels, smoothing, self.logits_bias(), self._compiles(batch))
