"""Batches without padding: a flat run of tokens, with the boundaries of its examples."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.pair import Pair, Tokens
from gapsum.model.batches.static_shape import Budget, StaticShape
from gapsum.runtime.batching import fitting

IGNORED = -100
# A padded group ends where its examples have become this much shorter than its first.
_SHORTEST_SHARE = 0.7
_LEAST_GROUP_TOKENS = 1024


class TensorFields:
    """For dataclasses that hold tensors."""

    def mapped(self: Any, change: Callable[[Tensor], Tensor]) -> Any:
        changed = {
            name: change(value) if isinstance(value, Tensor) else value.mapped(change)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | TensorFields)
        }
        return dataclasses.replace(self, **changed)

    def tensors(self) -> list[Tensor]:
        fields = (value for value in vars(self).values() if isinstance(value, Tensor | TensorFields))
        return [tensor for value in fields for tensor in ([value] if isinstance(value, Tensor) else value.tensors())]

    def to(self, device: torch.device) -> Self:
        return self.mapped(lambda tensor: tensor.to(device, non_blocking=True))

    def pinned(self) -> Self:
        """So that the copy to a GPU does not wait for the work before it."""
        return self.mapped(Tensor.pin_memory)


@dataclass(frozen=True)
class Packed(TensorFields):
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each example
    example: Tensor  # [tokens], the example that each belongs to
    boundaries: Tensor  # [examples + 1], int32
    lengths: tuple[int, ...]
    longest: int
    # It has the shape of a `StaticShape`.
    static: bool = False
    # How the model runs it.
    fused_attention: bool = False
    compiled: bool = False
    rotation: Tensor | None = None  # Of rotary positions, which all blocks of a stack share.
    # Of targets, where several follow each other for one source: the same tokens, with an example for each source.
    by_source: "Packed | None" = None

    @classmethod
    def of(cls, sequences: Sequence[Tokens | Sequence[int]]) -> Self:
        lengths = np.array([len(sequence) for sequence in sequences])
        boundaries = np.concatenate([[0], lengths.cumsum()])
        example = np.repeat(np.arange(len(lengths)), lengths)
        return cls(
            tokens=_joined(sequences),
            positions=torch.from_numpy(np.arange(boundaries[-1]) - boundaries[example]),
            example=torch.from_numpy(example),
            boundaries=torch.from_numpy(boundaries.astype(np.int32)),
            lengths=tuple(lengths.tolist()),
            longest=int(lengths.max()),
        )

    def facing_source(self) -> "Packed":
        """As queries of the attention to the source, which treats each token alone. So a source's keys serve all."""
        return dataclasses.replace(self.by_source, fused_attention=self.fused_attention) if self.by_source else self

    def padded(self, flat: Tensor, value: float = 0) -> Tensor:
        """[tokens, ...] to [examples, longest, ...]."""
        rows = flat.new_full((len(self.lengths) * self.longest, *flat.shape[1:]), value)
        return rows.index_copy(0, self._padded_places(), flat).unflatten(0, (-1, self.longest))

    def unpadded(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._padded_places())

    def _padded_places(self) -> Tensor:
        return self.example * self.longest + self.positions

    def visible(self) -> Tensor:
        """[examples, longest]: where `padded` holds a token."""
        return torch.arange(self.longest, device=self.tokens.device) < self.boundaries.diff()[:, None]


class Objective(TensorFields, ABC):
    """A loss other than the sum over all labels."""

    @abstractmethod
    def __call__(
        self, states: Tensor, table: Tensor | None, labels: Tensor, smoothing: float, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """As `summed_loss`, but with a sum for each of its terms. Without a table, the states are logits."""


@dataclass(frozen=True)
class PackedBatch(TensorFields):
    source: Packed
    target: Packed  # What the decoder reads: the labels, one step late.
    labels: Tensor
    masked_positions: Tensor
    masked_labels: Tensor
    parts: Tensor  # For each label; see `Pair`.
    objective: Objective | None = None

    @property
    def size(self) -> int:
        return len(self.source.tokens) + len(self.labels)

    @property
    def static(self) -> bool:
        return self.source.static

    @classmethod
    def of(cls, pairs: Sequence[Pair], start_token: int = 0) -> Self:
        source = Packed.of([pair.source for pair in pairs])
        labels = _joined([pair.target for pair in pairs])
        target = Packed.of([pair.target for pair in pairs])
        shifted = labels.roll(1).masked_fill(target.positions == 0, start_token)
        starts = source.boundaries[:-1].tolist()
        return cls(
            source=source,
            target=dataclasses.replace(target, tokens=shifted),
            labels=labels,
            masked_positions=_joined([pair.masked_positions + at for pair, at in zip(pairs, starts, strict=True)]),
            masked_labels=_joined([pair.masked_labels for pair in pairs]),
            parts=_joined([pair.parts if len(pair.parts) else np.zeros_like(pair.target) for pair in pairs]),
        )

    @classmethod
    def filling(cls, shape: StaticShape, pairs: Sequence[Pair], start_token: int = 0) -> Self:
        """Every tensor has the size that `shape` gives it. The padding adds nothing to the loss."""
        batch = cls.of([*pairs, *shape.fillers(pairs)], start_token)
        batch.labels[sum(len(pair.target) for pair in pairs) :] = IGNORED

        def static(side: Packed, longest: int) -> Packed:
            empty_examples = (0, shape.examples + 1 - len(side.boundaries))
            boundaries = functional.pad(side.boundaries, empty_examples, value=len(side.tokens))
            return dataclasses.replace(side, boundaries=boundaries, longest=longest, static=True)

        unmasked = (0, shape.masked - len(batch.masked_labels))
        return cls(
            source=static(batch.source, shape.longest_source),
            target=static(batch.target, shape.longest_target),
            labels=batch.labels,
            masked_positions=functional.pad(batch.masked_positions, unmasked),
            masked_labels=functional.pad(batch.masked_labels, unmasked, value=IGNORED),
            parts=batch.parts,
        )

    @classmethod
    def filler(cls) -> Self:
        """A batch whose loss and gradients are zero."""
        token = np.ones(1, np.int64)
        return dataclasses.replace(cls.of([Pair(token, token)]), labels=torch.tensor([IGNORED]))


def _joined(sequences: Sequence[Tokens | Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.concatenate(sequences).astype(np.int64))


def packed_batches(pairs: Sequence[Pair], budget: Budget, start_token: int) -> list[PackedBatch]:
    if (shape := budget.shape) is None:
        return [PackedBatch.of(group, start_token) for group in packed_groups(pairs, budget.tokens)]
    return [
        PackedBatch.filling(shape, group, start_token) if fits else PackedBatch.of(group, start_token)
        for group, fits in shape.fill(pairs)
    ]


def packed_groups(pairs: Sequence[Pair], budget: int) -> Iterable[list[Pair]]:
    """Groups of at most `budget` tokens. A larger pair is a group alone."""
    return fitting(pairs, lambda pair: len(pair.source) + len(pair.target), budget)


def padded_groups(pairs: Sequence[Pair], budget: int) -> Iterator[list[Pair]]:
    """Groups of like length, each of at most `budget` tokens, padding included. A larger pair is a group alone."""
    group: list[Pair] = []
    longest_target = 0
    for pair in sorted(pairs, key=lambda pair: -len(pair.source)):
        if group:
            longest = len(group[0].source)
            size = (len(group) + 1) * (longest + max(longest_target, len(pair.target)))
            if size > budget or (size > _LEAST_GROUP_TOKENS and len(pair.source) < _SHORTEST_SHARE * longest):
                yield group
                group, longest_target = [], 0
        group.append(pair)
        longest_target = max(longest_target, len(pair.target))
    if group:
        yield group
