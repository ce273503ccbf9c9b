"""An encoder reads a source that is too long for it in overlapping chunks (SLED, Ivgi and others, 2023).

Each chunk is encoded alone, with positions from 0. Only the states of its middle half are kept, since they have context
on both sides; the first and the last chunk also keep their outer end. So the decoder attends to one state per token.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedSequences


class ChunkSpan(NamedTuple):
    """After the prefix, a chunk holds the source's positions in `read`. It gives the states of those in `kept`."""

    read: range
    kept: range


@dataclass(frozen=True)
class Chunking:
    """A chunking cuts sources into chunks of at most `tokens` tokens."""

    tokens: int
    # This many tokens open every source, such as T5's task prefix. They open each chunk too, and count in its length.
    prefix: int = 0

    def spans(self, length: int) -> Iterator[ChunkSpan]:
        """Yield the chunks of one source of this length."""
        window = self.tokens - self.prefix
        context = window // 4
        stride = window - 2 * context
        kept_start = 0
        for start in range(self.prefix, length - window, stride):
            kept_end = start + window - context
            yield ChunkSpan(read=range(start, start + window), kept=range(kept_start, kept_end))
            kept_start = kept_end
        # The last chunk ends where the source ends.
        last_start = max(length - window, min(self.prefix, length))
        yield ChunkSpan(read=range(last_start, length), kept=range(kept_start, length))

    def split(self, source: PackedSequences) -> tuple[PackedSequences, Tensor]:
        """Return the chunks as separate examples, and for each source token the index of its state among theirs."""
        token_indices = []  # For each chunk, these are the indices of its tokens in `source.tokens`.
        state_indices = []
        source_offset = chunk_offset = 0
        for length in source.lengths:
            prefix = np.arange(min(self.prefix, length))
            for read, kept in self.spans(length):
                positions = np.concatenate([prefix, np.arange(read.start, read.stop)])
                token_indices.append(source_offset + positions)
                kept_in_chunk = np.arange(kept.start, kept.stop) - read.start + len(prefix)
                state_indices.append(chunk_offset + kept_in_chunk)
                chunk_offset += len(positions)
            source_offset += length

        # The chunks are packed on the host with indices in place of tokens, and get their tokens on the device.
        chunks = PackedSequences.of(token_indices)
        kept_states = torch.from_numpy(np.concatenate(state_indices))
        device = source.tokens.device
        if device.type == "cuda":
            chunks, kept_states = chunks.pinned(), kept_states.pin_memory()
        chunks = chunks.to(device)
        tokens = source.tokens[chunks.tokens]
        chunks = dataclasses.replace(chunks, tokens=tokens, fused_attention=source.fused_attention)
        return chunks, kept_states.to(device, non_blocking=True)
