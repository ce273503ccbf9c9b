"""Describes which part of each tensor a rank optimizes, and where that part lies in the rank's flat buffer."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gapsum.training.distributed.world import World

# How many of the following tensors are tried as the second of a block.
_SPACINGS_TRIED = 16


@dataclass(frozen=True)
class TensorSlice:
    """The part of one tensor that a rank holds: `length` numbers from `start` in the flattened tensor."""

    name: str
    shape: tuple[int, ...]  # The shape of the whole tensor.
    start: int
    length: int  # This is 0 if the rank holds nothing of the tensor.
    offset: int  # Where the slice begins in the rank's buffer.

    @classmethod
    def in_shard(
        cls, name: str, shape: tuple[int, ...], tensor_start: int, shard: range, shard_offset: int = 0
    ) -> Self:
        """Return the part of a tensor that falls within a rank's shard.

        `tensor_start` and `shard` are positions in a flat buffer of whole tensors. The rank keeps that shard at
        `shard_offset` in its own buffer.
        """
        overlap_start = max(tensor_start, shard.start)
        overlap_end = min(tensor_start + math.prod(shape), shard.stop)
        if overlap_start >= overlap_end:
            return cls(name, shape, start=0, length=0, offset=0)
        return cls(
            name,
            shape,
            start=overlap_start - tensor_start,
            length=overlap_end - overlap_start,
            offset=shard_offset + overlap_start - shard.start,
        )

    @property
    def span(self) -> slice:
        """The slice's place in the flattened whole tensor."""
        return slice(self.start, self.start + self.length)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The rows and columns of the whole tensor, seen as a matrix. A vector is one row."""
        rows = math.prod(self.shape[:-1])
        columns = self.shape[-1] if self.shape else 1
        return rows, columns

    def of(self, buffer: Tensor) -> Tensor:
        """Return this slice's view of the rank's buffer of weights, gradients or moments."""
        return buffer.detach()[self.offset : self.offset + self.length]


@dataclass(frozen=True)
class Partition:
    """A rank's part of one parameter group. It has a slice for every tensor, in the same order on every rank."""

    weights: Tensor  # The flat fp32 master weights.
    slices: list[TensorSlice]
    # This returns the slices of any rank. It is None where every rank has all of every tensor.
    slices_of: Callable[[int], list[TensorSlice]] | None = None

    @property
    def is_sharded(self) -> bool:
        """Whether the tensors are divided among the ranks."""
        return self.slices_of is not None

    def gather_tensor(self, piece: TensorSlice, buffer: Tensor, world: World) -> Tensor:
        """Return a whole tensor, put together from its slices in each rank's `buffer`. All ranks must call this."""
        if not self.is_sharded or world.size == 1:
            return piece.of(buffer).view(piece.shape)
        whole = torch.zeros(math.prod(piece.shape), device=world.device)
        whole[piece.span] = piece.of(buffer)
        world.all_reduce_(whole.view(torch.int32))  # The sum is taken over integers, where adding zeros changes no bit.
        return whole.view(piece.shape)


@dataclass(frozen=True)
class TensorBlock:
    """The same rectangle of several evenly spaced tensors of one shape, so that one kernel serves them all."""

    tensors: slice  # Indices among the tensors of that shape.
    rows: slice
    columns: slice
    offset: int  # Where the first tensor's rectangle begins in the buffer.
    stride: int  # The distance between two tensors in the buffer.

    def of(self, buffer: Tensor) -> Tensor:
        """Return this block's view of the rank's buffer, as [tensors, rows, columns]."""
        tensors = len(range(self.tensors.start, self.tensors.stop, self.tensors.step))
        rows = self.rows.stop - self.rows.start
        columns = self.columns.stop - self.columns.start
        start = buffer.storage_offset() + self.offset
        return buffer.detach().as_strided((tensors, rows, columns), (self.stride, columns, 1), start)


def tensor_blocks(slices: Sequence[TensorSlice], max_numbers: int) -> Iterator[TensorBlock]:
    """Cover the slices, whose tensors have one shape, with few blocks of about `max_numbers` numbers or fewer."""
    # Tensors can share a block if the rank holds the same part of each. For each such part, as a start and a length,
    # this maps the tensors' indices to their offsets in the buffer.
    offsets_by_part: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
    for index, piece in enumerate(slices):
        if piece.length:
            offsets_by_part[piece.start, piece.length][index] = piece.offset

    for (_, length), uncovered_offsets in offsets_by_part.items():
        while uncovered_offsets:
            indices, stride = _longest_even_run(uncovered_offsets, max_tensors=max(max_numbers // length, 1))
            first = slices[indices.start]
            tensors = slice(indices.start, indices.stop, indices.step)
            for rectangle in _rectangles(first, max_numbers):
                offset = first.offset + rectangle.start - first.start
                yield TensorBlock(tensors, rectangle.rows, rectangle.columns, offset, stride)
            for index in indices:
                del uncovered_offsets[index]


def _longest_even_run(offsets: dict[int, int], max_tensors: int) -> tuple[range, int]:
    """Return the most tensors, from the first on, whose indices and offsets are both evenly spaced, and their stride.

    `offsets` maps the tensors' indices to their offsets in the buffer.
    """
    first, *following = offsets
    best_run, best_stride = range(first, first + 1), 0
    for second in following[:_SPACINGS_TRIED]:
        index_step = second - first
        stride = offsets[second] - offsets[first]
        if stride <= 0:
            continue
        count = 1
        while count < max_tensors and offsets.get(first + count * index_step) == offsets[first] + count * stride:
            count += 1
        if count > len(best_run):
            last = first + (count - 1) * index_step
            best_run, best_stride = range(first, last + 1, index_step), stride
    return best_run, best_stride


class _Rectangle(NamedTuple):
    rows: slice
    columns: slice
    start: int  # Where it begins in the flattened tensor.


def _rectangles(piece: TensorSlice, max_numbers: int) -> Iterator[_Rectangle]:
    """Cut a slice of a matrix into rectangles: the end of a row, runs of whole rows, and the start of a row."""
    _, width = piece.matrix_shape
    position, end = piece.start, piece.start + piece.length
    while position < end:
        row, column = divmod(position, width)
        remaining = end - position
        is_partial_row = column > 0 or remaining < width
        if is_partial_row:
            rows, columns = 1, min(width - column, remaining)
        else:
            max_rows = max(1, max_numbers // width)
            rows, columns = min(remaining // width, max_rows), width
        yield _Rectangle(slice(row, row + rows), slice(column, column + columns), position)
        position += rows * columns
