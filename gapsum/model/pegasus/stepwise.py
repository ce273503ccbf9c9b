"""PEGASUS's decoder, one token at a time, with cached keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from gapsum.model.packed.layers import stacked_weights
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.packing import Packed
from gapsum.model.pair import Tokens
from gapsum.model.pegasus.blocks import Block


@dataclass
class _Cache:
    """Keys and values, each [rows, heads, tokens, head size]."""

    source: list[Tensor]  # A row for each document; its beams share it.
    own: list[Tensor]  # A row for each beam.


class PegasusSteps:
    """Rows are ordered by document, with equally many beams for each."""

    def __init__(self, model: PackedNetwork, sources: Sequence[Tokens | Sequence[int]]) -> None:
        self._model = model
        self._position = 0
        self.device = model.embedding.device
        packed = Packed.of(sources).to(self.device)
        memory = model.encode(packed)
        self._visible = (torch.arange(packed.longest, device=self.device) < packed.boundaries.diff()[:, None])[
            :, None, None
        ]
        self._layers: list[tuple[Block, _Cache]] = []
        for block in model.decoder.layers:
            assert isinstance(block, Block)
            attention = block.encoder_attn
            projections = attention.k_proj, attention.v_proj
            source = [
                pad_sequence(list(part.split(packed.lengths)), batch_first=True).transpose(1, 2).contiguous()
                for part in attention.project(memory, stacked_weights(*projections), *projections)
            ]
            self._layers.append((block, _Cache(source, [])))

    def logits(self, tokens: Tensor) -> Tensor:
        """[rows, vocabulary] for the token after `tokens` [rows]."""
        model = self._model
        x = model.embed(tokens) + model.decoder.embed_positions.weight[self._position]
        for block, cache in self._layers:
            x = x + self._attend_to_self(block, cache, x)
            x = x + self._attend_to_source(block, cache, x)
            x = x + block.fc2(block.activation(block.fc1(block.final_layer_norm(x))))
        self._position += 1
        return functional.linear(model.decoder.layer_norm(x), model.embedding, model.logits_bias())

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from these rows, and if `documents` is given, with those documents alone."""
        for _, cache in self._layers:
            cache.own = [part.index_select(0, rows) for part in cache.own]
            if documents is not None:
                cache.source = [part.index_select(0, documents) for part in cache.source]
        if documents is not None:
            self._visible = self._visible[documents]

    def _attend_to_self(self, block: Block, cache: _Cache, x: Tensor) -> Tensor:
        attention, x = block.self_attn, block.self_attn_layer_norm(x)
        query, *new = (
            projection(x).view(len(x), attention.heads, 1, -1)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        cache.own = [torch.cat(pair, dim=2) for pair in zip(cache.own, new, strict=True)] if cache.own else new
        return attention.out_proj(functional.scaled_dot_product_attention(query, cache.own[0], cache.own[1]).flatten(1))

    def _attend_to_source(self, block: Block, cache: _Cache, x: Tensor) -> Tensor:
        attention, (key, value) = block.encoder_attn, cache.source
        # A document's beams are its queries, so its keys are neither copied nor read once for each beam.
        query = attention.q_proj(block.encoder_attn_layer_norm(x)).view(len(key), -1, attention.heads, key.shape[-1])
        mixed = functional.scaled_dot_product_attention(query.transpose(1, 2), key, value, attn_mask=self._visible)
        return attention.out_proj(mixed.transpose(1, 2).reshape(x.shape))
