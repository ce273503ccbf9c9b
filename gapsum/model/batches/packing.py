"""A packed batch has no padding: its examples lie end to end in one flat tensor, which comes with their boundaries.

The two sequences [7, 8, 9] and [5, 6] are packed like this:

    tokens      7 8 9 5 6
    positions   0 1 2 0 1
    example     0 0 0 1 1
    boundaries  0 3 5
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.budget import MicroBatchBudget, StaticShape
from gapsum.model.batches.pair import TokenizedPair, Tokens
from gapsum.runtime.batching import batches_of_at_most

# A token with this label adds nothing to the loss, as in torch and transformers.
IGNORE_INDEX = -100
# A padded group of more than so many tokens ends at a source that is shorter than this fraction of its first.
_MIN_PADDED_GROUP_TOKENS = 1024
_MIN_LENGTH_FRACTION = 0.7


class TensorDataclass:
    """A dataclass inherits from this to move all its tensors at once, including those of nested dataclasses."""

    def tensors(self) -> list[Tensor]:
        """Return all tensors, in the order of the fields."""
        tensors = []
        for value in vars(self).values():
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, TensorDataclass):
                tensors += value.tensors()
        return tensors

    def to(self, device: torch.device) -> Self:
        """Return a copy on the device, without waiting for the transfer."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pinned(self) -> Self:
        """Return a copy in pinned memory, from which a transfer to a GPU need not wait for the work before it."""
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self: Any, function: Callable[[Tensor], Tensor]) -> Any:
        changes = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                changes[name] = function(value)
            elif isinstance(value, TensorDataclass):
                changes[name] = value._map_tensors(function)
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class PackedSequences(TensorDataclass):
    """This holds one side of a micro-batch, the sources or the targets, with the sequences end to end."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], counted from 0 in each example
    example: Tensor  # [tokens], the index of the example that each token belongs to
    boundaries: Tensor  # [examples + 1] in int32, which FlashAttention calls cu_seqlens
    # The lengths are Python numbers, so that reading them does not wait for the GPU.
    lengths: tuple[int, ...]
    longest: int
    # If set, the tensors are padded to a `StaticShape`, and `longest` is that shape's limit.
    static: bool = False

    # A network sets the next three fields on its own copy, to pass them to all its blocks.
    fused_attention: bool = False
    compiled: bool = False
    rotation: Tensor | None = None  # [2, tokens, 1, head size], the cosines and sines of rotary positions

    # Where several targets in a row have the same source, this holds the same tokens with one example per source.
    grouped_by_source: "PackedSequences | None" = None

    @classmethod
    def of(cls, sequences: Sequence[Tokens | Sequence[int]]) -> Self:
        """Pack sequences of token ids, on the CPU."""
        lengths = np.array([len(sequence) for sequence in sequences])
        boundaries = np.concatenate([[0], lengths.cumsum()])
        example = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(boundaries[-1]) - boundaries[example]
        return cls(
            tokens=_concatenate(sequences),
            positions=torch.from_numpy(positions),
            example=torch.from_numpy(example),
            boundaries=torch.from_numpy(boundaries.astype(np.int32)),
            lengths=tuple(lengths.tolist()),
            longest=int(lengths.max()),
        )

    def as_cross_attention_queries(self) -> "PackedSequences":
        """Return these targets with one example per source.

        Cross-attention treats each query alone. So all targets of a source can be one example, and share its keys.
        """
        if self.grouped_by_source is None:
            return self
        return dataclasses.replace(self.grouped_by_source, fused_attention=self.fused_attention)

    def padded(self, flat: Tensor, padding_value: float = 0) -> Tensor:
        """Turn [tokens, ...] into [examples, longest, ...], with the padding after each example."""
        padding = flat.new_full((len(self.lengths) * self.longest, *flat.shape[1:]), padding_value)
        return padding.index_copy(0, self._padded_indices(), flat).unflatten(0, (-1, self.longest))

    def unpadded(self, padded: Tensor) -> Tensor:
        """Turn [examples, longest, ...] into [tokens, ...]."""
        return padded.flatten(0, 1).index_select(0, self._padded_indices())

    def _padded_indices(self) -> Tensor:
        """Return the index of each token in a flattened [examples, longest]."""
        return self.example * self.longest + self.positions

    def attention_mask(self) -> Tensor:
        """Return the mask [examples, longest] that is True where `padded` holds a token, and False for padding."""
        positions = torch.arange(self.longest, device=self.tokens.device)
        lengths = self.boundaries.diff()
        return positions < lengths[:, None]


class CustomLoss(TensorDataclass, ABC):
    """A micro-batch carries one of these to replace the summed cross-entropy, as BRIO's ranking loss does."""

    @abstractmethod
    def __call__(
        self, states: Tensor, embedding: Tensor | None, labels: Tensor, smoothing: float, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Take the arguments of `summed_loss`, and return a sum for each term of the loss, and the tokens' losses.

        Without an embedding matrix, `states` are the logits.
        """


@dataclass(frozen=True)
class PackedBatch(TensorDataclass):
    """This is a micro-batch, which holds all inputs of one forward and backward pass."""

    source: PackedSequences
    # This is the decoder's input: each target shifted right by one token, after the start token.
    target: PackedSequences
    labels: Tensor  # [target tokens]
    masked_positions: Tensor  # [masked tokens], as indices into `source.tokens`
    masked_labels: Tensor  # [masked tokens]
    parts: Tensor  # [target tokens], see `TokenizedPair.parts`
    custom_loss: CustomLoss | None = None
    # All sources begin with the same so many tokens, which a decoder-only model may compute only once.
    shared_opening: int = 0

    @property
    def size(self) -> int:
        """Return the number of source and target tokens, including any padding."""
        return len(self.source.tokens) + len(self.labels)

    @property
    def static(self) -> bool:
        """Return whether the batch is padded to a `StaticShape`."""
        return self.source.static

    @classmethod
    def of(cls, pairs: Sequence[TokenizedPair], start_token: int = 0) -> Self:
        """Pack examples, on the CPU."""
        source = PackedSequences.of([pair.source for pair in pairs])
        target = PackedSequences.of([pair.target for pair in pairs])
        labels = target.tokens
        decoder_input = labels.roll(1).masked_fill(target.positions == 0, start_token)
        source_starts = source.boundaries[:-1].tolist()
        masked_positions = [start + pair.masked_positions for pair, start in zip(pairs, source_starts, strict=True)]
        parts = [pair.parts if len(pair.parts) else np.zeros_like(pair.target) for pair in pairs]
        return cls(
            source=source,
            target=dataclasses.replace(target, tokens=decoder_input),
            labels=labels,
            masked_positions=_concatenate(masked_positions),
            masked_labels=_concatenate([pair.masked_labels for pair in pairs]),
            parts=_concatenate(parts),
        )

    @classmethod
    def padded_to(cls, shape: StaticShape, pairs: Sequence[TokenizedPair], start_token: int = 0) -> Self:
        """Pack examples, and pad every tensor to the size that `shape` gives it. The padding has no loss."""
        batch = cls.of([*pairs, *shape.padding_examples(pairs)], start_token)
        real_target_tokens = sum(len(pair.target) for pair in pairs)
        batch.labels[real_target_tokens:] = IGNORE_INDEX

        def pad_boundaries(side: PackedSequences, longest: int) -> PackedSequences:
            # Repeating the last boundary adds empty examples.
            empty_examples = shape.examples + 1 - len(side.boundaries)
            boundaries = functional.pad(side.boundaries, (0, empty_examples), value=len(side.tokens))
            return dataclasses.replace(side, boundaries=boundaries, longest=longest, static=True)

        masked_padding = (0, shape.masked - len(batch.masked_labels))
        return cls(
            source=pad_boundaries(batch.source, shape.longest_source),
            target=pad_boundaries(batch.target, shape.longest_target),
            labels=batch.labels,
            masked_positions=functional.pad(batch.masked_positions, masked_padding),
            masked_labels=functional.pad(batch.masked_labels, masked_padding, value=IGNORE_INDEX),
            parts=batch.parts,
        )

    @classmethod
    def filler(cls) -> Self:
        """Return a dummy batch whose loss and gradients are zero, for a rank that has run out of micro-batches."""
        token = np.ones(1, np.int64)
        return dataclasses.replace(cls.of([TokenizedPair(token, token)]), labels=torch.tensor([IGNORE_INDEX]))


def _concatenate(sequences: Sequence[Tokens | Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.concatenate(sequences).astype(np.int64))


def packed_batches(pairs: Sequence[TokenizedPair], budget: MicroBatchBudget, start_token: int) -> list[PackedBatch]:
    """Split examples into packed micro-batches, which are padded to the budget's static shape if it has one."""
    if budget.shape is None:
        return [PackedBatch.of(group, start_token) for group in packed_groups(pairs, budget.tokens)]
    batches = []
    for group, fits_shape in budget.shape.group(pairs):
        if fits_shape:
            batches.append(PackedBatch.padded_to(budget.shape, group, start_token))
        else:
            batches.append(PackedBatch.of(group, start_token))
    return batches


def packed_groups(pairs: Sequence[TokenizedPair], max_tokens: int) -> Iterable[list[TokenizedPair]]:
    """Split examples, in their order, into groups of at most `max_tokens`. A larger example is a group alone."""
    return batches_of_at_most(pairs, lambda pair: len(pair.source) + len(pair.target), max_tokens)


def padded_groups(pairs: Sequence[TokenizedPair], max_tokens: int) -> Iterator[list[TokenizedPair]]:
    """Split examples into groups of similar length, for a model that pads them.

    A group has at most `max_tokens`, including the padding. A larger example is a group alone.
    """
    group: list[TokenizedPair] = []
    longest_target = 0
    for pair in sorted(pairs, key=lambda pair: -len(pair.source)):
        if group:
            longest_source = len(group[0].source)
            padded_tokens = (len(group) + 1) * (longest_source + max(longest_target, len(pair.target)))
            is_much_shorter = len(pair.source) < _MIN_LENGTH_FRACTION * longest_source
            if padded_tokens > max_tokens or (is_much_shorter and padded_tokens > _MIN_PADDED_GROUP_TOKENS):
                yield group
                group, longest_target = [], 0
        group.append(pair)
        longest_target = max(longest_target, len(pair.target))
    if group:
        yield group
