"""Shares work that needs whole matrices among the ranks, although ZeRO has cut the matrices into slices."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gapsum.training.distributed.world import World
from gapsum.training.optim.slices import Partition, TensorSlice


class MatrixSharder:
    """Assigns each matrix of a partition to one rank, its owner, which applies a function to the whole matrix.

    If the partition is sharded, one all-to-all brings the slices to the owners, and another takes the results back.
    Otherwise every rank has all matrices already, and an all-reduce shares the results.
    """

    def __init__(self, partition: Partition, world: World) -> None:
        self._world = world
        self._is_sharded = partition.is_sharded and world.size > 1
        owners = _assign_owners(partition.slices, world.size)
        owned_indices = [index for index, owner in enumerate(owners) if owner == world.rank]
        self._owned_shapes = [partition.slices[index].shape for index in owned_indices]

        # This is what the rank takes from the partition's buffer, and later writes back.
        local_slices = partition.slices if self._is_sharded else [partition.slices[index] for index in owned_indices]
        self._local_spans = _Spans((piece.offset, piece.length) for piece in local_slices)
        if self._is_sharded:
            self._plan_all_to_all(partition, owners, owned_indices)

    def _plan_all_to_all(self, partition: Partition, owners: Sequence[int], owned_indices: Sequence[int]) -> None:
        """Work out how much goes to each rank and comes from it, and where in the owned matrices that belongs."""
        assert partition.slices_of
        world_size = self._world.size
        self._send_sizes = [0] * world_size
        for piece, owner in zip(partition.slices, owners, strict=True):
            self._send_sizes[owner] += piece.length

        # The owned matrices are put together one after the other, in one flat buffer.
        sizes = [math.prod(shape) for shape in self._owned_shapes]
        *matrix_starts, self._owned_size = itertools.accumulate(sizes, initial=0)
        self._receive_sizes = []
        received_spans = []
        for rank in range(world_size):
            slices_there = partition.slices_of(rank) if owned_indices else []
            incoming = [slices_there[index] for index in owned_indices]
            self._receive_sizes.append(sum(piece.length for piece in incoming))
            for matrix_start, piece in zip(matrix_starts, incoming, strict=True):
                received_spans.append((matrix_start + piece.start, piece.length))
        self._received_spans = _Spans(received_spans)

    def apply_(self, function: Callable[[Tensor], Tensor], buffer: Tensor) -> Tensor:
        """Return a buffer like this one, with each matrix replaced by `function` of it. This may overwrite `buffer`.

        The function takes matrices of one shape, as [matrices, rows, columns]. All ranks must call this.
        """
        world = self._world
        local = self._local_spans.read(buffer)
        if not self._is_sharded:
            self._apply_to_owned_(function, local)
            own_results = self._local_spans.write(torch.zeros_like(buffer), local)
            return world.all_reduce_(own_results)

        received = world.all_to_all(local, self._send_sizes, self._receive_sizes)
        owned_matrices = self._received_spans.write(buffer.new_empty(self._owned_size), received)
        self._apply_to_owned_(function, owned_matrices)
        results = self._received_spans.read(owned_matrices)
        returned = world.all_to_all(results, self._receive_sizes, self._send_sizes)
        return self._local_spans.write(buffer, returned)

    def _apply_to_owned_(self, function: Callable[[Tensor], Tensor], owned_matrices: Tensor) -> None:
        """Apply the function in place to a flat buffer of the owned matrices, once for each shape."""
        start = 0
        for shape, same_shape in itertools.groupby(self._owned_shapes):
            end = start + len(list(same_shape)) * math.prod(shape)
            matrices = owned_matrices[start:end].view(-1, *shape)
            matrices.copy_(function(matrices))
            start = end


def _assign_owners(slices: Sequence[TensorSlice], world_size: int) -> list[int]:
    """Return each matrix's owner. Ranks get runs of neighbours with about equal FLOPs, so that little travels far."""
    costs = [math.prod(piece.shape) * min(piece.shape) for piece in slices]
    total_cost = sum(costs)
    owners = []
    cost_before = 0
    for cost in costs:
        # The owner is the rank in whose share of the total the middle of this cost lies. Doubling keeps it an integer.
        twice_the_middle = 2 * cost_before + cost
        owners.append(twice_the_middle * world_size // (2 * total_cost))
        cost_before += cost
    return owners


class _Spans:
    """A sequence of ranges in a flat buffer, which are read and written as if they were one."""

    def __init__(self, offsets_and_lengths: Iterable[tuple[int, int]]) -> None:
        self._spans: list[slice] = []
        for offset, length in offsets_and_lengths:
            if not length:
                continue
            if self._spans and self._spans[-1].stop == offset:  # Joining neighbours leaves fewer to copy.
                self._spans[-1] = slice(self._spans[-1].start, offset + length)
            else:
                self._spans.append(slice(offset, offset + length))

    def read(self, buffer: Tensor) -> Tensor:
        """Return the ranges' contents, one after the other. A single range is returned as a view."""
        if not self._spans:
            return buffer[:0]
        if len(self._spans) == 1:
            return buffer[self._spans[0]]
        return torch.cat([buffer[span] for span in self._spans])

    def write(self, buffer: Tensor, values: Tensor) -> Tensor:
        """Fill the ranges with `values`, and return the buffer."""
        views = [buffer[span] for span in self._spans]
        if views:
            torch._foreach_copy_(views, values.split([len(view) for view in views]))
        return buffer
