"""Which part of each tensor a rank optimizes, and where that part lies in the rank's flat buffer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gapsum.training.distributed.world import World


@dataclass(frozen=True)
class Slice:
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int  # in the flattened tensor
    length: int  # may be 0
    offset: int  # in the buffer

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
    """The same rectangle of several neighbouring tensors of one shape, so that one operation serves them all."""

    tensors: slice
    rows: slice
    columns: slice
    offset: int
    stride: int  # between the tensors, in the buffer

    def of(self, buffer: Tensor) -> Tensor:
        """A view of the buffer, [tensors, rows, columns]."""
        size = [part.stop - part.start for part in (self.tensors, self.rows, self.columns)]
        return buffer.detach().as_strided(size, (self.stride, size[2], 1), buffer.storage_offset() + self.offset)


def tensor_blocks(slices: Sequence[Slice], most_numbers: int) -> Iterator[TensorBlock]:
    """Cover `slices`, which have one shape, with blocks of about `most_numbers` or fewer."""
    first = 0
    while first < len(slices):
        piece = slices[first]
        stride = slices[first + 1].offset - piece.offset if first + 1 < len(slices) else piece.length
        end = first + 1
        while (
            end < len(slices)
            and stride > 0
            and (end + 1 - first) * piece.length <= most_numbers
            and (slices[end].start, slices[end].length) == (piece.start, piece.length)
            and slices[end].offset == piece.offset + (end - first) * stride
        ):
            end += 1
        for rows, columns, at in _rectangles(piece, most_numbers):
            yield TensorBlock(slice(first, end), rows, columns, piece.offset + at - piece.start, max(stride, 0))
        first = end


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
