"""Long sources in overlapping chunks (SLED, Ivgi and others, 2023).

The encoder reads each chunk alone, with positions from 0, and the decoder attends to one state for every token.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gapsum.model.batches.packing import Packed


@dataclass(frozen=True)
class Chunking:
    tokens: int
    # How many tokens open every source, such as T5's task. They open each chunk too, and count among its `tokens`.
    prefix: int = 0

    def spans(self, length: int) -> Iterator[tuple[range, range]]:
        """For a source of this length, what each chunk reads after the prefix, and whose states it keeps."""
        size = self.tokens - self.prefix
        context, kept_until = size // 4, 0
        for start in range(self.prefix, length - size, size - 2 * context):
            yield range(start, start + size), range(kept_until, kept_until := start + size - context)
        yield range(max(length - size, min(self.prefix, length)), length), range(kept_until, length)

    def chunks(self, source: Packed) -> tuple[Packed, Tensor]:
        """The chunks as examples, and for each token of `source` the place of its state among theirs."""
        taken, kept, first, placed = [], [], 0, 0
        for length in source.lengths:
            prefix = np.arange(min(self.prefix, length))
            for read, keeps in self.spans(length):
                taken.append(first + np.concatenate([prefix, np.arange(read.start, read.stop)]))
                kept.append(np.arange(keeps.start, keeps.stop) + placed + len(prefix) - read.start)
                placed += len(taken[-1])
            first += length
        device, places, kept_places = source.tokens.device, Packed.of(taken), torch.from_numpy(np.concatenate(kept))
        if device.type == "cuda":
            places, kept_places = places.pinned(), kept_places.pin_memory()
        places = places.to(device)
        tokens = source.tokens[places.tokens]
        chunks = dataclasses.replace(places, tokens=tokens, fused_attention=source.fused_attention)
        return chunks, kept_places.to(device, non_blocking=True)
