"""These functions join each prompt of a micro-batch with its target, on the device and without waiting for it.

The prompts [1, 2, 3] and [1, 2, 4] share an opening of two tokens. With the targets [7, 8] and [9] they give:

    whole        1 2 3 7 1 2 4     what each example attends to
    distinct     1 2 3 7 4         what must be computed, since a causal model treats an opening alike in all examples
    predicting   3 7 4             the tokens after which a label comes
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedBatch, PackedSequences
from gapsum.model.batches.pair import TokenizedPair

# Sharing an opening takes an attention mask, which costs more than it saves below this fraction of the tokens.
_MIN_SHARED_FRACTION = 0.03


def pack_with_shared_opening(pairs: Sequence[TokenizedPair]) -> PackedBatch:
    """Pack examples, and note how many tokens all prompts begin with. A prompt's last token is never among them."""
    limit = min(len(pair.source) for pair in pairs) - 1
    openings = np.stack([pair.source[:limit] for pair in pairs])
    is_common = (openings == openings[0]).all(0)
    length = int(is_common.cumprod().sum())
    batch = PackedBatch.of(pairs)
    saved_tokens = length * (len(pairs) - 1)
    if saved_tokens < _MIN_SHARED_FRACTION * batch.size:
        return batch
    return dataclasses.replace(batch, shared_opening=length)


def join(batch: PackedBatch) -> tuple[PackedSequences, Tensor]:
    """Return the whole sequences, and for each label the index of the token in them that predicts it."""
    source, target = batch.source, batch.target
    # A target's input begins with a start token, whose place the prompt's last token takes.
    source_indices = _indices(source) + target.boundaries[source.example] - source.example
    target_indices = _indices(target) + source.boundaries[target.example + 1] - target.example - 1
    tokens = source.tokens.new_empty(batch.size - len(source.lengths))
    tokens.index_copy_(0, target_indices, target.tokens).index_copy_(0, source_indices, source.tokens)

    lengths = [prompt + summary - 1 for prompt, summary in zip(source.lengths, target.lengths, strict=True)]
    boundaries = source.boundaries + target.boundaries - _boundary_numbers(source)
    example = _example_of_tokens(boundaries, len(tokens))
    positions = torch.arange(len(tokens), device=tokens.device) - boundaries[example]
    return PackedSequences(tokens, positions, example, boundaries, tuple(lengths), max(lengths)), target_indices


def without_repeated_opening(whole: PackedSequences, opening: int) -> tuple[PackedSequences, Tensor]:
    """Return the distinct tokens, where only the first example has the opening, and each whole token's index there."""
    first, *others = whole.lengths
    lengths = (first, *(length - opening for length in others))
    boundaries = whole.boundaries - opening * (_boundary_numbers(whole) - 1).clamp(min=0)
    example = _example_of_tokens(boundaries, sum(lengths))
    kept = torch.arange(len(example), device=example.device) + opening * example
    distinct = PackedSequences(whole.tokens[kept], whole.positions[kept], example, boundaries, lengths, max(lengths))
    indices = torch.where(whole.positions < opening, whole.positions, _indices(whole) - opening * whole.example)
    return distinct, indices


def _indices(packed: PackedSequences) -> Tensor:
    return torch.arange(len(packed.tokens), device=packed.tokens.device)


def _boundary_numbers(packed: PackedSequences) -> Tensor:
    """Return 0, 1 and so on for each boundary, in the boundaries' dtype."""
    return torch.arange(len(packed.boundaries), dtype=packed.boundaries.dtype, device=packed.boundaries.device)


def _example_of_tokens(boundaries: Tensor, tokens: int) -> Tensor:
    """Return the example of each token. Given their number, torch need not ask the device for it."""
    return torch.repeat_interleave(boundaries.diff().long(), output_size=tokens)
