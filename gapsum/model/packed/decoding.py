"""A `PackedNetwork` decodes one token at a time, with a cache of keys and values for each block.

In the shapes here, `beams` counts the beams of all documents. They are ordered by document, equally many for each.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import PackedSequences
from gapsum.model.packed.layers import PackedBlock


class KVCache:
    """This cache holds one decoder block's keys and values, and computes both kinds of attention from them.

    Both methods take queries of [beams, heads, head size], and return [beams, hidden].
    """

    def __init__(
        self, source_keys: Tensor, source_values: Tensor, source: PackedSequences, source_mask: Tensor
    ) -> None:
        # These are [documents, heads, longest source, head size]. The beams of a document share them.
        self._source_keys = source.padded(source_keys).transpose(1, 2).contiguous()
        self._source_values = source.padded(source_values).transpose(1, 2).contiguous()
        self._source_mask = source_mask  # [documents, 1, 1, longest source]
        # From the first step on, these are [beams, heads, tokens so far, head size].
        self._keys: Tensor | None = None
        self._values: Tensor | None = None

    def self_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Append the newest token's key and value, and attend to all tokens so far."""
        self._keys = _append(self._keys, key)
        self._values = _append(self._values, value)
        return functional.scaled_dot_product_attention(query[:, :, None], self._keys, self._values).flatten(1)

    def cross_attention(self, query: Tensor) -> Tensor:
        """Attend to the source of each beam's document."""
        # A document's beams act as its sequence of queries, so its keys are neither copied nor read once per beam.
        documents = len(self._source_keys)
        queries = query.unflatten(0, (documents, -1)).transpose(1, 2)  # [documents, heads, their beams, head size]
        attended = functional.scaled_dot_product_attention(
            queries, self._source_keys, self._source_values, attn_mask=self._source_mask
        )
        return attended.transpose(1, 2).reshape(len(query), -1)

    def keep(self, beams: Tensor, documents: Tensor | None) -> None:
        """Continue from these beams, and if `documents` is given, with those documents alone."""
        if self._keys is not None and self._values is not None:
            self._keys = self._keys.index_select(0, beams)
            self._values = self._values.index_select(0, beams)
        if documents is not None:
            self._source_keys = self._source_keys.index_select(0, documents)
            self._source_values = self._source_values.index_select(0, documents)
            self._source_mask = self._source_mask[documents]


def _append(cached: Tensor | None, newest: Tensor) -> Tensor:
    """Append [beams, heads, head size] to [beams, heads, tokens so far, head size]."""
    newest = newest[:, :, None]
    return newest if cached is None else torch.cat([cached, newest], dim=2)


class PackedSteps:
    """This is the decoder that a search drives. `next_logits` runs the network on one token at a position."""

    def __init__(
        self,
        blocks: Iterable[PackedBlock],
        source: PackedSequences,
        encoder_states: Tensor,
        next_logits: Callable[[Tensor, int, Sequence[KVCache]], Tensor],
    ) -> None:
        self.device = encoder_states.device
        self._next_logits = next_logits
        self._position = 0
        source_mask = source.attention_mask()[:, None, None]
        self._caches = [
            KVCache(*block.cross_attention_keys_and_values(encoder_states), source, source_mask) for block in blocks
        ]

    def logits(self, tokens: Tensor) -> Tensor:
        """Return the logits, [beams, vocabulary], of the token that follows each beam's newest in `tokens`."""
        logits = self._next_logits(tokens, self._position, self._caches)
        self._position += 1
        return logits

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from the beams in `rows`, and if `documents` is given, with those documents alone."""
        for cache in self._caches:
            cache.keep(rows, documents)
