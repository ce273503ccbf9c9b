"""An encoder-decoder over packed batches, with one table for its inputs and its logits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.architecture import Architecture
from gapsum.model.loss import compute_type, summed_loss
from gapsum.model.packed.stepwise import Cache, PackedSteps
from gapsum.model.packing import IGNORED, Kernel, Packed, PackedBatch
from gapsum.model.pair import Tokens
from gapsum.model.spec import Network
from gapsum.model.weights import hold_frozen_weights_as_buffers


class PackedNetwork(Network):
    # A family's stacks. Each has `layers` and is called as a `PackedBlock` is. The decoder has `step`, too.
    encoder: Any
    decoder: Any
    # Whether all of its pass can work on a `StaticShape`.
    takes_static_batches = True

    def __init__(self, shape: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.shape, self.dropout, self.label_smoothing = shape, dropout, label_smoothing
        # Owned by the root module, so that ZeRO-3 has it gathered both for the look-up and for the loss.
        self.embedding = nn.Parameter(torch.empty(shape.rows, shape.hidden))
        # The fast paths, which the `Tuner` chooses.
        self.kernel: Kernel = "plain"
        self.compiled = False
        self.encoder_only = False
        # With n, the loss is followed by its sums over the tokens of `parts` 1 to n, which have no gradient.
        self.loss_parts = 0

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
        vectors = functional.embedding(tokens, self.embedding, padding_idx=0)
        vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
        return vectors * self.shape.hidden**0.5 if self.shape.scale_embedding else vectors

    def logits_bias(self) -> Tensor | None:
        return None

    def cached_numbers(self) -> int:
        return 2 * self.shape.decoder_layers * self.shape.hidden

    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> PackedSteps:
        source = Packed.of(sources).to(self.embedding.device)
        return PackedSteps(self.decoder.layers, source, self.encode(source), self._next_logits)

    def _next_logits(self, tokens: Tensor, position: int, caches: Sequence[Cache]) -> Tensor:
        states = self.decoder.step(self.embed(tokens), position, caches)
        return functional.linear(states, self.embedding, self.logits_bias())

    def encode(self, source: Packed) -> Tensor:
        """[tokens, hidden], for decoding."""
        return self.encoder(self.embed(source.tokens), source, 0.0)

    def states(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """The encoder's and the decoder's outputs, each [tokens, hidden]."""
        dropout = self.dropout if self.training else 0.0
        sides = batch.source.tokens, batch.target.tokens
        # One look-up for both sides, since each look-up has a gradient as large as the table.
        source, target = self.embed(torch.cat(sides)).split([len(side) for side in sides])
        sources, targets = self._sides(batch)
        encoded = self.encoder(source, sources, dropout)
        memory = encoded.to(compute_type(self.embedding))
        return encoded, self.decoder(target, targets, dropout, memory, sources)

    def _sides(self, batch: PackedBatch) -> tuple[Packed, Packed]:
        # cuDNN plans anew for every shape.
        kernel = "flash" if self.kernel == "cudnn" and not batch.static else self.kernel
        paths: dict[str, Any] = {"kernel": kernel, "compiled": self._compiles(batch)}
        return dataclasses.replace(batch.source, **paths), dataclasses.replace(batch.target, **paths)

    def _compiles(self, batch: PackedBatch) -> bool:
        return self.compiled and self.training and batch.static

    def forward(self, batch: PackedBatch) -> Tensor:
        """The loss, summed over the target tokens and the masked source tokens."""
        if self.encoder_only:
            source = self._sides(batch)[0]
            encoded = self.encoder(self.embed(source.tokens), source, self.dropout * self.training)
            # One row without a label, so that a batch with nothing masked has a loss too.
            states, labels = encoded[:1], torch.full_like(batch.labels[:1], IGNORED)
        else:
            (encoded, states), labels = self.states(batch), batch.labels
        if len(batch.masked_labels):
            states = torch.cat([states, encoded[batch.masked_positions]])
            labels = torch.cat([labels, batch.masked_labels])
        smoothing = self.label_smoothing if self.training else 0.0
        total, each = summed_loss(states, self.embedding, labels, smoothing, self.logits_bias(), self._compiles(batch))
        if not self.loss_parts:
            return total
        chosen = batch.parts == torch.arange(1, self.loss_parts + 1, device=each.device)[:, None]
        return torch.cat([total[None], (each[: len(batch.parts)] * chosen).sum(1)])
