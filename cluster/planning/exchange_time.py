"""Estimates how long the ranks' collectives hold up a step."""

import math
from dataclasses import dataclass

from gapsum.model.architecture import Architecture
from gapsum.model.memory import HardwareLayout
from gapsum.training.costs import gradient_bucket_size

# The latency from one rank of a ring to the next. NCCL's own model has 1.9 µs within a node, and 4 µs between two.
HOP_SECONDS = 2.2e-6
# The backward pass's share of a micro-batch's time. Gradients travel during it, and weights during the forward pass.
BACKWARD_SHARE = 2 / 3
# A step waits for so many small collectives: one for the loop's results, and two in the optimizer.
SMALL_COLLECTIVES = 3
_FP32_BYTES = 4
_BF16_BYTES = 2
# Between nodes, the bus bandwidth counts so many links together, of which a rank has one.
_LINKS_PER_NODE = 8


@dataclass(frozen=True)
class Ring:
    """Describes the ring of ranks around which collectives pass their data."""

    ranks: int
    # An all-reduce's bus bandwidth, in bytes a second.
    bandwidth: float
    spans_nodes: bool

    def seconds(self, total_bytes: float, collectives: int = 1) -> float:
        """Return the time to reduce-scatter or all-gather so many bytes. An all-reduce is one of each."""
        return (self.ranks - 1) * (total_bytes / self.ranks / self.bandwidth + collectives * HOP_SECONDS)

    def small_all_reduce_seconds(self) -> float:
        """Return the time to all-reduce a few numbers, which NCCL sends up and down a tree."""
        return 2 * math.log2(self.ranks) * HOP_SECONDS


def exposed_seconds(
    shape: Architecture, layout: HardwareLayout, ring: Ring, micro_batches: int, micro_batch_seconds: float
) -> float:
    """Return the time of a step's collectives that does not overlap with computation."""
    forward_seconds = (1 - BACKWARD_SHARE) * micro_batch_seconds
    backward_seconds = BACKWARD_SHARE * micro_batch_seconds
    weight_bytes = _BF16_BYTES if layout.bf16 else _FP32_BYTES
    optimizer_seconds = SMALL_COLLECTIVES * ring.small_all_reduce_seconds() + _muon_seconds(shape, layout, ring)
    if layout.zero_stage == 1 and layout.accumulates_locally:
        reduce_scatter = _exposed_ring_seconds(shape, ring, _FP32_BYTES, overlap_seconds=backward_seconds)
        overlapped_all_gather = _exposed_ring_seconds(shape, ring, weight_bytes, overlap_seconds=forward_seconds)
        return optimizer_seconds + reduce_scatter + overlapped_all_gather

    # An all-reduce goes twice around the ring, and each round overlaps with half of the backward pass.
    all_reduce = 2 * _exposed_ring_seconds(shape, ring, _FP32_BYTES, overlap_seconds=backward_seconds / 2)
    all_gather = _exposed_ring_seconds(shape, ring, weight_bytes, overlap_seconds=0)
    if layout.zero_stage == 0:
        return optimizer_seconds + all_reduce
    if layout.zero_stage == 1:
        return optimizer_seconds + all_reduce + all_gather
    if layout.zero_stage == 2:
        return optimizer_seconds + micro_batches * all_reduce + all_gather
    # Stage 3 gathers the weights for each forward and each backward pass.
    return optimizer_seconds + micro_batches * (all_reduce + 2 * all_gather)


def _exposed_ring_seconds(shape: Architecture, ring: Ring, bytes_per_parameter: int, overlap_seconds: float) -> float:
    """Return the time to send all buckets once around the ring, less what overlaps with `overlap_seconds` of work.

    The embedding matrix and the first blocks never overlap, since a micro-batch needs them first and ends with them.
    """
    embedding_size = shape.vocab_size * shape.hidden
    bucket_size = gradient_bucket_size(ring.ranks)
    bucket_count = 1 + math.ceil((shape.parameters - embedding_size) / bucket_size)
    all_buckets = ring.seconds(bytes_per_parameter * shape.parameters, bucket_count)
    first_two_buckets = ring.seconds(bytes_per_parameter * min(embedding_size + bucket_size, shape.parameters), 2)
    return max(first_two_buckets, all_buckets - overlap_seconds)


def _muon_seconds(shape: Architecture, layout: HardwareLayout, ring: Ring) -> float:
    """Return the time to send each matrix whole, in bf16, to the rank that orthogonalizes it, and its update back."""
    if layout.optimizer != "muon" or ring.ranks == 1:
        return 0.0
    matrix_bytes = [_BF16_BYTES * rows * columns for rows, columns in shape.block_matrix_shapes()]
    if layout.zero_stage == 0:  # Every rank has all gradients, so only the updates are all-reduced.
        return 2 * ring.seconds(sum(matrix_bytes))
    busiest_rank_bytes = max(sum(matrix_bytes) / ring.ranks, max(matrix_bytes))
    rank_bandwidth = ring.bandwidth / _LINKS_PER_NODE if ring.spans_nodes else ring.bandwidth
    return 2 * busiest_rank_bytes / rank_bandwidth
