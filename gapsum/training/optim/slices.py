"""Which part of each tensor a rank optimizes, and where that part lies in the rank's flat buffer."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gapsum.training.distributed.world import World

# How many of the following tensors are tried as the second of a block.
_SPACINGS_TRIED = 16


@dataclass(frozen=True)
class Slice:
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int  # in the flattened tensor
    length: int  # may be 0
    offset: int  # in the buffer

    @classmethod
    def in_shard(cls, name: str, shape: tuple[int, ...], at: int, shard: range, shard_offset: int = 0) -> Self:
        """Cut a tensor that begins `at` in a flat buffer to a `shard` of that, which a rank holds at `shard_offset`."""
        start, end = max(at, shard.start), min(at + math.prod(shape), shard.stop)
        if start >= end:
            return cls(name, shape, 0, 0, 0)
        return cls(name, shape, start - at, end - start, shard_offset + start - shard.start)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """A vector is one row."""
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    def of(self, buffer: Tensor) -> Tensor:
        return buffer.detach()[self.offset : self.offset + self.length]


@dataclass(frozen=True)
class Partition:
    """A rank's part of one parameter group. It has a slice for every tensor, in the same order on every rank."""

    weights: Tensor  # flat, fp32
    slices: list[Slice]
    # Any rank's slices. None where every rank has all of every tensor.
    slices_of: Callable[[int], list[Slice]] | None = None

    @property
    def sharded(self) -> bool:
        return self.slices_of is not None

    def whole(self, piece: Slice, buffer: Tensor, world: World) -> Tensor:
        """The whole tensor, from the parts in each rank's `buffer`. All ranks must call this."""
        if not self.sharded or world.size == 1:
            return piece.of(buffer).view(piece.shape)
        whole = torch.zeros(math.prod(piece.shape), device=world.device)
        whole[piece.start : piece.start + piece.length] = piece.of(buffer)
        world.sum_(whole.view(torch.int32))  # As integers, adding zeros changes no bit.
        return whole.view(piece.shape)


@dataclass(frozen=True)
class TensorBlock:
    """The same rectangle of several evenly spaced tensors of one shape, so that one operation serves them all."""

    tensors: slice
    rows: slice
    columns: slice
    offset: int
    stride: int  # between the tensors, in the buffer

    def of(self, buffer: Tensor) -> Tensor:
        """A view of the buffer, [tensors, rows, columns]."""
        size = [len(range(part.stop)[part]) for part in (self.tensors, self.rows, self.columns)]
        return buffer.detach().as_strided(size, (self.stride, size[2], 1), buffer.storage_offset() + self.offset)


def tensor_blocks(slices: Sequence[Slice], most_numbers: int) -> Iterator[TensorBlock]:
    """Cover `slices`, which have one shape, with blocks of about `most_numbers` or fewer."""
    # By what is held of a tensor, the numbers of those tensors and their offsets.
    alike: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
    for tensor, piece in enumerate(slices):
        if piece.length:
            alike[piece.start, piece.length][tensor] = piece.offset
    for (_, length), offsets in alike.items():
        while offsets:
            tensors, stride = _longest_even_run(offsets, max(most_numbers // length, 1))
            piece, chosen = slices[tensors.start], slice(tensors.start, tensors.stop, tensors.step)
            for rows, columns, at in _rectangles(piece, most_numbers):
                yield TensorBlock(chosen, rows, columns, piece.offset + at - piece.start, stride)
            for tensor in tensors:
                del offsets[tensor]


def _longest_even_run(offsets: dict[int, int], most: int) -> tuple[range, int]:
    """Return tensors from the first on that are evenly spaced both in number and in the buffer, and their stride."""
    first, *following = offsets
    best = range(first, first + 1), 0
    for second in following[:_SPACINGS_TRIED]:
        step, stride, count = second - first, offsets[second] - offsets[first], 1
        while stride > 0 and count < most and offsets.get(first + count * step) == offsets[first] + count * stride:
            count += 1
        if count > len(best[0]):
            best = range(first, first + (count - 1) * step + 1, step), stride
    return best


def _rectangles(piece: Slice, most_numbers: int) -> Iterator[tuple[slice, slice, int]]:
    """A slice of a matrix is the end of a row, whole rows, and the start of a row."""
    width = piece.matrix_shape[1]
    at, end = piece.start, piece.start + piece.length
    while at < end:
        row, column = divmod(at, width)
        if column or end - at < width:
            rows, columns = 1, min(width - column, end - at)
        else:
            rows, columns = min((end - at) // width, max(1, most_numbers // width)), width
        yield slice(row, row + rows), slice(column, column + columns), at
        at += rows * columns
