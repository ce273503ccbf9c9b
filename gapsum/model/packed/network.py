"""`PackedNetwork` is the forward pass of gapsum's own families, from token ids to the loss.

    source ids -> embedding -> encoder -> encoder states [source tokens, hidden]
    target ids -> embedding -> decoder, which attends to those -> decoder states [target tokens, hidden]
    decoder states -> the fused LM head and cross-entropy -> loss

One embedding matrix serves the encoder's input, the decoder's input and the LM head.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.architecture import Architecture
from gapsum.model.batches.packing import IGNORE_INDEX, PackedBatch, PackedSequences
from gapsum.model.losses.cross_entropy import summed_loss
from gapsum.model.ops.linear import matmul_dtype
from gapsum.model.ops.main_grad import embedding_lookup
from gapsum.model.packed.decoding import KVCache, PackedSteps
from gapsum.model.spec import EncoderDecoderNetwork
from gapsum.model.weights import hold_frozen_weights_as_buffers


class PackedNetwork(EncoderDecoderNetwork):
    """This network runs on packed batches. A family's subclass adds the two stacks, and initializes the weights."""

    # Each stack has `layers`, which are `PackedBlock`s. The decoder also has a method `step`, for decoding.
    encoder: Any
    decoder: Any
    # This is False for BERTSUM, whose encoder is a transformers model with embeddings of its own.
    encoder_uses_shared_embedding = True

    def __init__(self, architecture: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.architecture = architecture
        self.dropout = dropout
        self.label_smoothing = label_smoothing
        # The root module owns this matrix, so that ZeRO-3 keeps it gathered for both the lookup and the loss.
        self.embedding = nn.Parameter(torch.empty(architecture.vocab_size, architecture.hidden))
        self.encoder_only = False
        # The `Tuner` turns these fast paths on once it has checked them.
        self.fused_attention = False
        self.compiled = False

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the loss of each target token followed by that of each masked source token."""
        if self.encoder_only:
            encoder_states = self.encode(self._with_fast_paths(batch.source))
            # One row without a label gives a batch in which nothing is masked a loss too.
            states, labels = encoder_states[:1], torch.full_like(batch.labels[:1], IGNORE_INDEX)
        else:
            encoder_states, states = self.states(batch)
            labels = batch.labels
        if len(batch.masked_labels):
            states = torch.cat([states, encoder_states[batch.masked_positions]])
            labels = torch.cat([labels, batch.masked_labels])

        smoothing = self.label_smoothing if self.training else 0.0
        if batch.custom_loss is not None:
            return batch.custom_loss(states, self.embedding, labels, smoothing, self.logits_bias())
        compiled = self._runs_compiled(batch.source)
        return summed_loss(states, self.embedding, labels, smoothing, self.logits_bias(), compiled)

    def states(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the outputs of the encoder, [source tokens, hidden], and of the decoder, [target tokens, hidden]."""
        source, target = self._with_fast_paths(batch.source), self._with_fast_paths(batch.target)
        if self.chunking or not self.encoder_uses_shared_embedding:
            encoder_states = self.encode_with_chunking(source)
            embedded_target = self.embed(target.tokens)
        else:
            # Both sides share one lookup, since without a `main_grad` each has a gradient as large as the matrix.
            embedded = self.embed(torch.cat([source.tokens, target.tokens]))
            embedded_source, embedded_target = embedded.split([len(source.tokens), len(target.tokens)])
            encoder_states = self.encoder(embedded_source, source, self._active_dropout)
        # Autocast would convert the encoder's states again in every decoder block.
        cast_encoder_states = encoder_states.to(matmul_dtype(self.embedding))
        decoder_states = self.decoder(embedded_target, target, self._active_dropout, cast_encoder_states, source)
        return encoder_states, decoder_states

    def encode(self, source: PackedSequences) -> Tensor:
        """Run the encoder on each whole example, and return [source tokens, hidden]."""
        return self.encoder(self.embed(source.tokens), source, self._active_dropout)

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the tokens' embeddings, [tokens, hidden], in fp32 like the residual stream that they start."""
        # As in transformers, the row of the padding token, which starts PEGASUS's decoder, learns only in the LM head.
        vectors = embedding_lookup(tokens, self.embedding, padding_token=0)
        vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
        if self.architecture.scale_embedding:
            return vectors * self.architecture.hidden**0.5
        return vectors

    def logits_bias(self) -> Tensor | None:
        """Return the bias of the LM head, [vocabulary], or None if it has none."""
        return None

    @property
    def _active_dropout(self) -> float:
        return self.dropout if self.training else 0.0

    def _with_fast_paths(self, packed: PackedSequences) -> PackedSequences:
        """Return a copy of one side of a batch that tells the blocks which fast paths to take."""
        return dataclasses.replace(packed, fused_attention=self.fused_attention, compiled=self._runs_compiled(packed))

    def _runs_compiled(self, packed: PackedSequences) -> bool:
        return self.compiled and self.training and packed.static

    @property
    def takes_static_batches(self) -> bool:
        """Return whether the whole pass can run on a `StaticShape`. BERTSUM's padding and chunks both vary in size."""
        return self.encoder_uses_shared_embedding and not self.chunking

    def new_like(self, architecture: Architecture) -> "PackedNetwork":
        """Return a newly initialized network of other sizes that runs the same kernels as this one."""
        return type(self)(architecture, label_smoothing=self.label_smoothing)

    def train_encoder_only(self) -> None:
        """Train on masked source tokens alone. The decoder's own weights are frozen, and are saved with the rest."""
        self.encoder_only = True
        # The decoder gives up the modules that it shares with the encoder, since ZeRO-3 would wait for a pass through
        # every block that holds one.
        encoder_modules = set(self.encoder.modules())
        for parent in (self.decoder, *self.decoder.layers):
            shared_names = [name for name, module in parent.named_children() if module in encoder_modules]
            for name in shared_names:
                delattr(parent, name)
        self.decoder.requires_grad_(False)
        hold_frozen_weights_as_buffers(self)

    def _start_decoder(self, source: PackedSequences, encoder_states: Tensor) -> PackedSteps:
        return PackedSteps(self.decoder.layers, source, encoder_states, self._next_logits)

    def _next_logits(self, tokens: Tensor, position: int, caches: Sequence[KVCache]) -> Tensor:
        """Feed the decoder one token for each beam, and return the logits of the next, [beams, vocabulary]."""
        states = self.decoder.step(self.embed(tokens), position, caches)
        return functional.linear(states, self.embedding, self.logits_bias())

    def kv_cache_values_per_token(self) -> int:
        """Return how many values the decoder's key-value cache holds for one token, over all layers."""
        return 2 * self.architecture.decoder_layers * self.architecture.hidden
