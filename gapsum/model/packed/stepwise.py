"""A packed network's decoder, one token at a time, with cached keys and values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import Packed


class Cache:
    """One block's keys and values. Its attention takes [rows, heads, head size], and gives [rows, hidden]."""

    def __init__(self, source: Sequence[Tensor], packed: Packed, visible: Tensor) -> None:
        # Each [rows, heads, tokens, head size]. The source's have a row for each document, which its beams share.
        self._source, self._visible = [packed.padded(part).transpose(1, 2).contiguous() for part in source], visible
        self._own: list[Tensor] = []

    def within(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        new = [key[:, :, None], value[:, :, None]]
        self._own = [torch.cat(pair, dim=2) for pair in zip(self._own, new, strict=True)] if self._own else new
        return functional.scaled_dot_product_attention(query[:, :, None], self._own[0], self._own[1]).flatten(1)

    def across(self, query: Tensor) -> Tensor:
        key, value = self._source
        # A document's beams are its queries, so its keys are neither copied nor read once for each beam.
        by_document = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(by_document, key, value, attn_mask=self._visible)
        return mixed.transpose(1, 2).reshape(len(query), -1)

    def keep(self, rows: Tensor, documents: Tensor | None) -> None:
        self._own = [part.index_select(0, rows) for part in self._own]
        if documents is not None:
            self._source = [part.index_select(0, documents) for part in self._source]
            self._visible = self._visible[documents]


class PackedSteps:
    """Rows are ordered by document, with equally many beams for each."""

    def __init__(
        self, blocks: Any, source: Packed, memory: Tensor, step: Callable[[Tensor, int, Sequence[Cache]], Tensor]
    ) -> None:
        """`step` gives the logits for tokens at a position."""
        self.device, self._step, self._position = memory.device, step, 0
        visible = source.visible()[:, None, None]
        self._caches = [Cache(block.keys_and_values(memory), source, visible) for block in blocks]

    def logits(self, tokens: Tensor) -> Tensor:
        self._position += 1
        return self._step(tokens, self._position - 1, self._caches)

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        for cache in self._caches:
            cache.keep(rows, documents)
