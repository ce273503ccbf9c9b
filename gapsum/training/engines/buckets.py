"""Lays a group's parameters out in one flat buffer, cut into buckets that travel between the ranks one at a time.

Matrices follow the model's order, so the backward pass completes the buckets from last to first, and the forward pass
needs them from first to last. Where the weights are sharded, each rank owns an equal part of every bucket.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from gapsum.training.costs import gradient_bucket_size
from gapsum.training.optim.slices import TensorSlice
from gapsum.training.task import ParameterGroup

# So many bf16 numbers take 128 bytes. NCCL and cuBLAS are fastest at addresses that are multiples of that.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Bucket:
    """A range of a group's flat buffer. It holds its matrices, then its vectors, and then padding."""

    matrices: dict[str, nn.Parameter]
    vectors: dict[str, nn.Parameter]
    start: int
    size: int

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The matrices and vectors by name, in the buffer's order."""
        return self.matrices | self.vectors

    @property
    def padding(self) -> int:
        """The count of unused numbers at the end."""
        return self.size - sum(parameter.numel() for parameter in self.parameters.values())

    def spans(self) -> dict[str, slice]:
        """Return where each parameter lies in the group's buffer, by name."""
        spans, start = {}, self.start
        for name, parameter in self.parameters.items():
            spans[name] = slice(start, start + parameter.numel())
            start += parameter.numel()
        return spans

    def of(self, buffer: Tensor, shards: int = 1) -> Tensor:
        """Return this bucket's view of a whole buffer, or of a buffer that holds one of `shards` of each bucket."""
        return buffer.detach()[self.start // shards : (self.start + self.size) // shards]


def split_into_buckets(model: nn.Module, group: ParameterGroup, shards: int) -> list[Bucket]:
    """Return the buckets of a group, each of which can be cut into `shards` equal, aligned parts."""
    position_in_model = {parameter: position for position, parameter in enumerate(model.parameters())}
    vectors = {name: parameter for name, parameter in group.parameters.items() if parameter.dim() < 2}
    matrix_names = [name for name in group.parameters if name not in vectors]
    matrix_names.sort(key=lambda name: position_in_model[group.parameters[name]])

    matrices_by_bucket: list[dict[str, nn.Parameter]] = [{}]
    for name in matrix_names:
        filled = sum(matrix.numel() for matrix in matrices_by_bucket[-1].values())
        if filled >= gradient_bucket_size(shards):
            matrices_by_bucket.append({})
        matrices_by_bucket[-1][name] = group.parameters[name]

    buckets, start = [], 0
    for index, matrices in enumerate(matrices_by_bucket):
        # All vectors follow the first bucket's matrices, where their odd sizes misalign nothing else.
        bucket_vectors = vectors if index == 0 else {}
        size = _padded_size([*matrices.values(), *bucket_vectors.values()], shards)
        buckets.append(Bucket(matrices, bucket_vectors, start, size))
        start += size
    return buckets


def slices_of_rank(group: ParameterGroup, buckets: Sequence[Bucket], shards: int, rank: int) -> list[TensorSlice]:
    """Return what a rank owns of each of the group's tensors, and where that lies in the buffer of its shards."""
    slices = {}
    for bucket in buckets:
        shard_size = bucket.size // shards
        shard = range(bucket.start + rank * shard_size, bucket.start + (rank + 1) * shard_size)
        for name, span in bucket.spans().items():
            shape = tuple(group.parameters[name].shape)
            slices[name] = TensorSlice.in_shard(name, shape, span.start, shard, shard_offset=bucket.start // shards)
    return [slices[name] for name in group.parameters]


def _padded_size(parameters: Sequence[Tensor], shards: int) -> int:
    """Return a bucket's size. With the usual shapes each shard then has whole rows, which saves optimizer kernels."""
    widest_row = max(parameter.shape[-1] if parameter.dim() else 1 for parameter in parameters)
    multiple = shards * _round_up(widest_row, _ALIGNMENT)
    return _round_up(sum(parameter.numel() for parameter in parameters), multiple)


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
