"""How long the ranks' collectives hold up a step."""

import math
from dataclasses import dataclass

from gapsum.model.architecture import Architecture
from gapsum.model.memory import HardwareLayout
from gapsum.training.costs import bucket_numbers

# From one rank of a ring to the next. NCCL's own model has 1.9 µs within a node, and 4 µs between two nodes.
HOP_SECONDS = 2.2e-6
# The part of a pass that goes backward, behind which gradients travel. Weights travel behind the rest.
BACKWARD_SHARE = 2 / 3
# The small collectives that a step waits for: the loop's table of results, and the optimizer's two.
SMALL_COLLECTIVES = 3


@dataclass(frozen=True)
class Ring:
    ranks: int
    # Bytes in a second, as an all-reduce's bus bandwidth.
    bandwidth: float
    spans_nodes: bool

    def seconds(self, size: float, collectives: int = 1) -> float:
        """Return the time to reduce-scatter or all-gather so many bytes. An all-reduce is one of each."""
        return (self.ranks - 1) * (size / self.ranks / self.bandwidth + collectives * HOP_SECONDS)

    def small_all_reduce_seconds(self) -> float:
        """NCCL sends little data up and down a tree."""
        return 2 * math.log2(self.ranks) * HOP_SECONDS


def exposed_seconds(shape: Architecture, layout: HardwareLayout, ring: Ring, passes: int, pass_seconds: float) -> float:
    """Return the time of a step's collectives that no pass hides."""
    forward, backward = (1 - BACKWARD_SHARE) * pass_seconds, BACKWARD_SHARE * pass_seconds
    weight_bytes, stage = 2 if layout.bf16 else 4, layout.zero_stage
    small = SMALL_COLLECTIVES * ring.small_all_reduce_seconds() + _muon_seconds(shape, layout, ring)
    if stage == 1 and layout.has_local_passes:
        return small + _behind(backward, shape, ring, 4) + _behind(forward, shape, ring, weight_bytes)
    # An all-reduce goes twice around the ring.
    reducing, gathering = 2 * _behind(backward / 2, shape, ring, 4), _behind(0, shape, ring, weight_bytes)
    reductions, gatherings = ((1, 0), (1, 1), (passes, 1), (passes, 2 * passes))[stage]
    return small + reductions * reducing + gatherings * gathering


def _behind(hiding_seconds: float, shape: Architecture, ring: Ring, bytes_each: int) -> float:
    """Return what is left of sending all buckets around the ring beside work that takes `hiding_seconds`.

    Nothing hides the embedding matrix and the first blocks, which a pass needs first and completes last.
    """
    embedding, bucket = shape.rows * shape.hidden, bucket_numbers(ring.ranks)
    buckets = 1 + math.ceil((shape.parameters - embedding) / bucket)
    everything = ring.seconds(bytes_each * shape.parameters, buckets)
    first_two = ring.seconds(bytes_each * min(embedding + bucket, shape.parameters), 2)
    return max(first_two, everything - hiding_seconds)


def _muon_seconds(shape: Architecture, layout: HardwareLayout, ring: Ring) -> float:
    """Each matrix goes whole, in bf16, to the rank that orthogonalizes it, and its update comes back."""
    if layout.optimizer != "muon" or ring.ranks == 1:
        return 0.0
    sizes = [rows * columns for rows, columns in shape.block_matrices()]
    if not layout.zero_stage:  # All ranks have all gradients, and all-reduce the updates.
        return 2 * ring.seconds(2 * sum(sizes))
    busiest = max(sum(sizes) / ring.ranks, max(sizes))
    # Between nodes a rank has one of the eight links that the bus bandwidth counts together.
    own_bandwidth = ring.bandwidth / 8 if ring.spans_nodes else ring.bandwidth
    return 2 * 2 * busiest / own_bandwidth
