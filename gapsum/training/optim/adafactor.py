"""Adafactor on flat slices.

ZeRO hands an optimizer slices that cut across tensors. Adafactor needs sums over each whole tensor, so every rank
adds up its part and the ranks exchange the sums. The factored moments are small, and every rank keeps them whole.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gapsum.training.distributed.world import World
from gapsum.training.optim.slices import Partition, Slice, TensorBlock, tensor_blocks
from gapsum.training.optim.step import Step, add_scaled_

_DECAY_POWER = -0.8
_SQUARE_FLOOR = 1e-30
_SCALE_FLOOR = 1e-3
# On a CPU a block should stay in the cache between operations; on a GPU, few launches matter more.
_BLOCK_NUMBERS = {"cpu": 1 << 19, "cuda": 1 << 26}


@dataclass(frozen=True)
class _LikeTensors:
    """The tensors of one shape, and their places in the flat statistics."""

    slices: list[Slice]
    blocks: list[TensorBlock]
    first_tensor: int
    first_moment: int

    def moments(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the row and the column statistics: [tensors, rows] and [tensors, columns]."""
        count, (rows, columns) = len(self.slices), self.slices[0].matrix_shape
        both = flat[self.first_moment : self.first_moment + count * (rows + columns)].view(count, -1)
        return both[:, :rows], both[:, rows:]

    def each(self, flat: Tensor) -> Tensor:
        """A view of one number for each tensor."""
        return flat[self.first_tensor : self.first_tensor + len(self.slices)]


class Adafactor:
    """With β = 1 - step^-0.8, and R and C the β-averages of the row and column means of G²:

    U = G / √(R Cᵀ / mean(R)),  W -= rate * max(RMS(W), 0.001) * U / max(1, RMS(U))

    A vector is a matrix of one row, for which this is the unfactored rule.
    """

    def __init__(self, partition: Partition, world: World, weight_decay: float) -> None:
        self._partition, self._world, self._weight_decay = partition, world, weight_decay
        device = partition.weights.device
        self._like_tensors = []
        tensors = moments = 0
        for _, members in itertools.groupby(partition.slices, key=lambda piece: piece.shape):
            slices = list(members)
            blocks = list(tensor_blocks(slices, _BLOCK_NUMBERS["cpu" if device.type == "cpu" else "cuda"]))
            self._like_tensors.append(_LikeTensors(slices, blocks, tensors, moments))
            tensors += len(slices)
            moments += len(slices) * sum(slices[0].matrix_shape)
        self._held = [like for like in self._like_tensors if like.blocks]
        self._moments = torch.zeros(moments, device=device)
        self._sizes = torch.tensor([float(math.prod(piece.shape)) for piece in partition.slices], device=device)
        self._summands = torch.empty_like(self._moments)
        for like in self._like_tensors:
            rows, columns = like.moments(self._summands)
            rows.fill_(columns.shape[1])
            columns.fill_(rows.shape[1])

    def whole_state(self) -> dict[str, Tensor]:
        return {
            f"{kind}/{piece.name}": moments[index]
            for like in self._like_tensors
            for kind, moments in zip(("row_moment", "column_moment"), like.moments(self._moments), strict=True)
            for index, piece in enumerate(like.slices)
        }

    def sliced_state(self) -> dict[str, Tensor]:
        return {}

    def update(self, gradients: Tensor, step: Step) -> None:
        """Overwrites `gradients`."""
        weights = self._partition.weights
        squares, weight_squares = self._summed_squares(gradients)
        beta = 1 - step.taken * step.number**_DECAY_POWER
        add_scaled_(self._moments.mul_(beta), squares / self._summands + _SQUARE_FLOOR, 1 - beta)
        self._divide_by_moments(gradients)
        update_squares = self._over_ranks(self._sum_squares_by_tensor(gradients, torch.zeros_like(self._sizes)))
        weight_rms, update_rms = (weight_squares / self._sizes).sqrt(), (update_squares / self._sizes).sqrt()
        rates = step.rate * weight_rms.clamp(min=_SCALE_FLOOR)
        factors = -rates / update_rms.clamp(min=1)
        for like in self._held:
            for block in like.blocks:
                part = block.of(weights)
                if self._weight_decay and len(like.slices[0].shape) > 1:
                    part.mul_(1 - self._weight_decay * like.each(rates)[block.tensors, None, None])
                part.addcmul_(block.of(gradients), like.each(factors)[block.tensors, None, None])

    def _summed_squares(self, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Of the gradients by row and by column, and of the weights by tensor; one buffer, so one exchange."""
        sums = gradients.new_zeros(len(self._moments) + len(self._sizes))
        squares, weight_squares = sums[: len(self._moments)], sums[len(self._moments) :]
        for like in self._held:
            rows, columns = like.moments(squares)
            for block in like.blocks:
                squared = block.of(gradients).square()
                torch.sum(squared, 2, out=rows[block.tensors, block.rows])  # No two blocks share a row.
                columns[block.tensors, block.columns].add_(squared.sum(1))
        self._sum_squares_by_tensor(self._partition.weights, weight_squares)
        self._over_ranks(sums)
        return squares, weight_squares

    def _sum_squares_by_tensor(self, buffer: Tensor, sums: Tensor) -> Tensor:
        """Write this rank's part into `sums`. Rows are summed first, since a whole tensor's norm loses digits."""
        by_row = torch.zeros_like(self._moments)
        for like in self._held:
            rows, _ = like.moments(by_row)
            for block in like.blocks:
                torch.linalg.vector_norm(block.of(buffer), dim=2, out=rows[block.tensors, block.rows])
        by_row.square_()
        for like in self._held:
            torch.sum(like.moments(by_row)[0], 1, out=like.each(sums))
        return sums

    def _divide_by_moments(self, gradients: Tensor) -> None:
        """Turn G into U."""
        factors = self._moments.clone()
        for like in self._held:
            rows, _ = like.moments(factors)
            rows /= rows.mean(1, keepdim=True)
        factors.rsqrt_()
        for like in self._held:
            row_factors, column_factors = like.moments(factors)
            for block in like.blocks:
                update = block.of(gradients)
                update.mul_(row_factors[block.tensors, block.rows, None])
                update.mul_(column_factors[block.tensors, None, block.columns])

    def _over_ranks(self, sums: Tensor) -> Tensor:
        return self._world.sum_(sums) if self._partition.sharded else sums
