"""How a group's parameters lie in one flat buffer, cut into buckets that travel between the ranks one at a time.

Matrices follow the model's order, so the backward pass completes the buckets from last to first, and the forward pass
needs them from first to last. Where the weights are sharded, each rank owns an equal part of every bucket.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from gapsum.training.costs import bucket_numbers
from gapsum.training.optim.slices import Slice
from gapsum.training.task import Group

# NCCL and cuBLAS are fastest at addresses that are multiples of 128 bytes.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Bucket:
    # Both in the buffer's order. Padding follows them.
    matrices: dict[str, nn.Parameter]
    vectors: dict[str, nn.Parameter]
    start: int
    size: int

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return self.matrices | self.vectors

    @property
    def padding(self) -> int:
        return self.size - sum(parameter.numel() for parameter in self.parameters.values())

    def places(self) -> Iterator[tuple[str, nn.Parameter, slice]]:
        """Give each parameter with its name and its place in the group's buffer."""
        start = self.start
        for name, parameter in self.parameters.items():
            yield name, parameter, slice(start, start + parameter.numel())
            start += parameter.numel()

    def of(self, buffer: Tensor, shards: int = 1) -> Tensor:
        """Return its part of a whole buffer, or of one that holds a rank's shard of each bucket."""
        return buffer.detach()[self.start // shards : (self.start + self.size) // shards]


def buckets_of(model: nn.Module, group: Group, shards: int) -> list[Bucket]:
    """The vectors all go behind the first bucket's matrices, where their odd sizes misalign nothing else."""
    places = {parameter: place for place, parameter in enumerate(model.parameters())}
    vectors = {name: parameter for name, parameter in group.parameters.items() if parameter.dim() < 2}
    runs: list[dict[str, nn.Parameter]] = [{}]
    for name, parameter in sorted(group.parameters.items(), key=lambda named: places[named[1]]):
        if name not in vectors:
            if sum(matrix.numel() for matrix in runs[-1].values()) >= bucket_numbers(shards):
                runs.append({})
            runs[-1][name] = parameter

    buckets, start = [], 0
    for matrices in runs:
        own_vectors = vectors if matrices is runs[0] else {}
        size = _padded_size([*matrices.values(), *own_vectors.values()], shards)
        buckets.append(Bucket(matrices, own_vectors, start, size))
        start += size
    return buckets


def _padded_size(parameters: Sequence[Tensor], shards: int) -> int:
    """With the usual sizes every shard then holds whole rows, which saves the optimizer kernels."""
    widest_row = max(parameter.shape[-1] if parameter.dim() else 1 for parameter in parameters)
    multiple = shards * _rounded_up(widest_row, _ALIGNMENT)
    return _rounded_up(sum(parameter.numel() for parameter in parameters), multiple)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def slices_of(group: Group, buckets: Sequence[Bucket], shards: int, rank: int) -> list[Slice]:
    """Return what a rank owns of each of the group's tensors, and where that lies among its shards."""
    slices = {}
    for bucket in buckets:
        shard_size = bucket.size // shards
        shard = range(bucket.start + rank * shard_size, bucket.start + (rank + 1) * shard_size)
        for name, parameter, place in bucket.places():
            slices[name] = Slice.in_shard(name, tuple(parameter.shape), place.start, shard, bucket.start // shards)
    return [slices[name] for name in group.parameters]
