"""Deals a partition's matrices out whole, each to one rank, and hands the results back to the ranks' slices."""

import itertools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gapsum.training.distributed.world import World
from gapsum.training.optim.slices import Partition, Slice


class _Stretches:
    """Parts of a flat buffer, in an order."""

    def __init__(self, stretches: Iterable[tuple[int, int]]) -> None:
        """Each is an offset and a length. Neighbours are joined, so that there is less to copy."""
        self._parts: list[slice] = []
        for offset, length in stretches:
            if length and self._parts and self._parts[-1].stop == offset:
                self._parts[-1] = slice(self._parts[-1].start, offset + length)
            elif length:
                self._parts.append(slice(offset, offset + length))

    def taken_from(self, buffer: Tensor) -> Tensor:
        views = [buffer[part] for part in self._parts] or [buffer[:0]]
        return views[0] if len(views) == 1 else torch.cat(views)

    def put_into(self, buffer: Tensor, values: Tensor) -> Tensor:
        if views := [buffer[part] for part in self._parts]:
            torch._foreach_copy_(views, values.split([len(view) for view in views]))
        return buffer


class Dealer:
    """Ranks get runs of neighbouring matrices that take about equally long, so little travels far."""

    def __init__(self, partition: Partition, world: World) -> None:
        self._world, self._is_cut = world, partition.sharded and world.size > 1
        costs = [math.prod(piece.shape) * min(piece.shape) for piece in partition.slices]
        ends = list(itertools.accumulate(costs))
        owners = [(2 * end - cost) * world.size // (2 * ends[-1]) for cost, end in zip(costs, ends, strict=True)]
        mine = [index for index, owner in enumerate(owners) if owner == world.rank]
        self._mine = [partition.slices[index] for index in mine]
        starts = [0, *itertools.accumulate(math.prod(piece.shape) for piece in self._mine)]
        self._numbers = starts.pop()
        self._held = _Stretches((it.offset, it.length) for it in (partition.slices if self._is_cut else self._mine))
        if partition.slices_of and self._is_cut:
            self._sent = [0] * world.size
            for piece, owner in zip(partition.slices, owners, strict=True):
                self._sent[owner] += piece.length
            others = (partition.slices_of(rank) if mine else [] for rank in range(world.size))
            theirs: list[list[Slice]] = [[slices[index] for index in mine] for slices in others]
            self._received = [sum(piece.length for piece in pieces) for pieces in theirs]
            self._arriving = _Stretches(
                (start + it.start, it.length) for pieces in theirs for start, it in zip(starts, pieces, strict=True)
            )

    def apply_(self, function: Callable[[Tensor], Tensor], buffer: Tensor) -> Tensor:
        """Replace each matrix of a buffer by `function` of it, which takes [matrices, rows, columns]. All must call."""
        world, whole = self._world, self._held.taken_from(buffer)
        if self._is_cut:
            arrived = world.exchange(whole, self._sent, self._received)
            whole = self._arriving.put_into(buffer.new_empty(self._numbers), arrived)
        start = 0
        for shape, alike in itertools.groupby(piece.shape for piece in self._mine):
            matrices = whole[start : start + len(list(alike)) * math.prod(shape)].view(-1, *shape)
            matrices.copy_(function(matrices))
            start += matrices.numel()
        if self._is_cut:
            returned = world.exchange(self._arriving.taken_from(whole), self._received, self._sent)
            return self._held.put_into(buffer, returned)
        return world.sum_(self._held.put_into(torch.zeros_like(buffer), whole))
