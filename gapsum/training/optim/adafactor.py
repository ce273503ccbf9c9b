"""Adafactor (Shazeer and Stern, 2018) on a rank's flat slices.

ZeRO hands an optimizer slices that cut across tensors. Adafactor needs sums over each whole tensor, so every rank
adds up its part and the ranks all-reduce the sums. The factored moments are small, and every rank keeps them whole.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gapsum.training.distributed.world import World
from gapsum.training.optim.optimizer import OptimizerStep, add_scaled_
from gapsum.training.optim.slices import Partition, TensorBlock, TensorSlice, tensor_blocks

_DECAY_POWER = -0.8
# These are the paper's ε₁ and ε₂.
_MIN_SQUARED_GRADIENT = 1e-30
_MIN_WEIGHT_SCALE = 1e-3
# On a CPU a block should stay in the cache between operations; on a GPU, few launches matter more.
_BLOCK_NUMBERS = {"cpu": 1 << 19, "cuda": 1 << 26}


@dataclass(frozen=True)
class _ShapeGroup:
    """The tensors of one shape, which are processed together, and their places in the flat buffers of statistics.

    There are two kinds of such buffers. A factored one has a number for each row and each column of every tensor, and
    a per-tensor one has a single number for every tensor.
    """

    slices: list[TensorSlice]
    # These cover what this rank holds of the tensors, which may be nothing.
    blocks: list[TensorBlock]
    per_tensor_start: int
    factored_start: int

    def rows_and_columns(self, factored: Tensor) -> tuple[Tensor, Tensor]:
        """Return this group's views of a factored buffer: [tensors, rows] and [tensors, columns]."""
        tensors = len(self.slices)
        rows, columns = self.slices[0].matrix_shape
        end = self.factored_start + tensors * (rows + columns)
        by_tensor = factored[self.factored_start : end].view(tensors, -1)
        return by_tensor[:, :rows], by_tensor[:, rows:]

    def per_tensor(self, buffer: Tensor) -> Tensor:
        """Return this group's view of a per-tensor buffer: [tensors]."""
        return buffer[self.per_tensor_start : self.per_tensor_start + len(self.slices)]


class Adafactor:
    """Updates each matrix W with gradient G, without momentum, and with steps relative to the size of W:

        β = 1 - step^-0.8
        R = βR + (1 - β) * (the mean of G² in each row),  and C likewise for each column
        U = G / √(R Cᵀ / mean(R))
        W = W - learning_rate * max(RMS(W), 0.001) * U / max(1, RMS(U))

    A vector is treated as a matrix of one row, for which this is the unfactored rule.
    """

    def __init__(self, partition: Partition, world: World, weight_decay: float) -> None:
        self._partition = partition
        self._world = world
        self._weight_decay = weight_decay
        device = partition.weights.device

        self._shape_groups = []
        block_numbers = _BLOCK_NUMBERS["cpu" if device.type == "cpu" else "cuda"]
        per_tensor_size = factored_size = 0
        for _, same_shape in itertools.groupby(partition.slices, key=lambda piece: piece.shape):
            slices = list(same_shape)
            blocks = list(tensor_blocks(slices, block_numbers))
            self._shape_groups.append(_ShapeGroup(slices, blocks, per_tensor_size, factored_size))
            per_tensor_size += len(slices)
            factored_size += len(slices) * sum(slices[0].matrix_shape)
        self._held_groups = [group for group in self._shape_groups if group.blocks]

        self._moments = torch.zeros(factored_size, device=device)  # This holds R and C.
        # These two hold how many numbers each tensor, row and column has. They turn sums into means.
        self._tensor_sizes = torch.tensor([float(math.prod(piece.shape)) for piece in partition.slices], device=device)
        self._row_and_column_sizes = torch.empty_like(self._moments)
        for group in self._shape_groups:
            row_count, column_count = group.slices[0].matrix_shape
            row_sizes, column_sizes = group.rows_and_columns(self._row_and_column_sizes)
            row_sizes.fill_(column_count)
            column_sizes.fill_(row_count)

    def replicated_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for group in self._shape_groups:
            row_moments, column_moments = group.rows_and_columns(self._moments)
            state |= {f"row_moment/{piece.name}": row_moments[index] for index, piece in enumerate(group.slices)}
            state |= {f"column_moment/{piece.name}": column_moments[index] for index, piece in enumerate(group.slices)}
        return state

    def sharded_state(self) -> dict[str, Tensor]:
        return {}

    def update(self, gradients: Tensor, step: OptimizerStep) -> None:
        gradient_squares, weight_squares = self._sum_squares_of_gradients_and_weights(gradients)

        # Move R and C towards the mean squares of the gradient. In a skipped step β is 1, so they stay.
        beta = 1 - step.applied * step.number**_DECAY_POWER
        self._moments.mul_(beta)
        mean_squares = gradient_squares / self._row_and_column_sizes + _MIN_SQUARED_GRADIENT
        add_scaled_(self._moments, mean_squares, 1 - beta)

        # Turn G into U, in place.
        updates = self._divide_by_root_of_moments_(gradients)

        # Make each tensor's step relative to the size of its weights, and clip its update to an RMS of 1.
        update_squares = torch.zeros_like(self._tensor_sizes)
        self._sum_squares_per_tensor(updates, out=update_squares)
        self._sum_over_ranks_(update_squares)
        weight_rms = (weight_squares / self._tensor_sizes).sqrt()
        update_rms = (update_squares / self._tensor_sizes).sqrt()
        step_sizes = step.learning_rate * weight_rms.clamp(min=_MIN_WEIGHT_SCALE)
        update_scales = -step_sizes / update_rms.clamp(min=1)

        self._decay_and_add(updates, update_scales, step_sizes)

    def _sum_squares_of_gradients_and_weights(self, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sums of G² for each row and column, and of W² for each tensor, over all ranks."""
        # Both lie in one buffer, so that they take one all-reduce.
        factored_size = len(self._moments)
        sums = gradients.new_zeros(factored_size + len(self._tensor_sizes))
        gradient_squares, weight_squares = sums[:factored_size], sums[factored_size:]
        for group in self._held_groups:
            row_sums, column_sums = group.rows_and_columns(gradient_squares)
            for block in group.blocks:
                squares = block.of(gradients).square()
                torch.sum(squares, 2, out=row_sums[block.tensors, block.rows])  # No two blocks share a row.
                column_sums[block.tensors, block.columns].add_(squares.sum(1))
        self._sum_squares_per_tensor(self._partition.weights, out=weight_squares)
        self._sum_over_ranks_(sums)
        return gradient_squares, weight_squares

    def _sum_squares_per_tensor(self, buffer: Tensor, out: Tensor) -> None:
        """Write this rank's part of each tensor's sum of squares into the per-tensor buffer `out`.

        The rows are summed first, because the norm of a whole tensor loses digits.
        """
        factored = torch.zeros_like(self._moments)
        for group in self._held_groups:
            row_norms, _ = group.rows_and_columns(factored)
            for block in group.blocks:
                torch.linalg.vector_norm(block.of(buffer), dim=2, out=row_norms[block.tensors, block.rows])
        factored.square_()
        for group in self._held_groups:
            row_squares, _ = group.rows_and_columns(factored)
            torch.sum(row_squares, 1, out=group.per_tensor(out))

    def _divide_by_root_of_moments_(self, gradients: Tensor) -> Tensor:
        """Divide G in place by √(R Cᵀ / mean(R)), as one factor for each row and one for each column. Return it."""
        factors = self._moments.clone()
        for group in self._held_groups:
            row_moments, _ = group.rows_and_columns(factors)
            row_moments /= row_moments.mean(1, keepdim=True)
        factors.rsqrt_()
        for group in self._held_groups:
            row_factors, column_factors = group.rows_and_columns(factors)
            for block in group.blocks:
                gradient = block.of(gradients)
                gradient.mul_(row_factors[block.tensors, block.rows, None])
                gradient.mul_(column_factors[block.tensors, None, block.columns])
        return gradients

    def _decay_and_add(self, updates: Tensor, update_scales: Tensor, step_sizes: Tensor) -> None:
        """Decay the matrices in proportion to their step sizes, and add each tensor's scaled update to its weights."""
        for group in self._held_groups:
            is_matrix = len(group.slices[0].shape) > 1
            for block in group.blocks:
                weights = block.of(self._partition.weights)
                if self._weight_decay and is_matrix:
                    weights.mul_(1 - self._weight_decay * group.per_tensor(step_sizes)[block.tensors, None, None])
                weights.addcmul_(block.of(updates), group.per_tensor(update_scales)[block.tensors, None, None])

    def _sum_over_ranks_(self, sums: Tensor) -> None:
        """Add the other ranks' parts to these sums, if the tensors are sharded."""
        if self._partition.is_sharded:
            self._world.all_reduce_(sums)
