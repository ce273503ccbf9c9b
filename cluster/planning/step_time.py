"""Estimates how long a training step takes, from the device's work, the host's work and the ranks' communication."""

import math
from dataclasses import dataclass

from cluster.planning.exchange_time import BACKWARD_SHARE, HOP_SECONDS, Ring, exposed_seconds
from cluster.planning.micro_batch_time import DeviceRates, micro_batch_work
from gapsum.model.architecture import Architecture
from gapsum.model.memory import HardwareLayout
from gapsum.training.costs import TEAM_EXAMPLES

# The optimizer moves so many bytes for each parameter that a rank owns, in about so many kernels.
UPDATE_BYTES = 32
UPDATE_KERNELS = 100
# Muon does so many Newton-Schulz iterations.
MUON_ITERATIONS = 5

# The host's seconds for a micro-batch that is replayed as one CUDA graph.
HOST_REPLAYED = 0.001
# The host's seconds for any other micro-batch of `large`. They grow with the number of blocks.
HOST_COMPILED = 0.055
HOST_EAGER = 0.085
HOST_STAGE_2 = 0.160
HOST_STAGE_3 = 0.700
BLOCKS_OF_LARGE = 32
# The host's seconds for the optimizer and the collectives of one step.
HOST_STEP = 0.010
# The host's seconds to load each example of the rank's team, and the further seconds for each that it keeps.
HOST_TEAM_EXAMPLE = 25e-6
HOST_OWN_EXAMPLE = 50e-6

# The standard deviation of a team's tokens, as a share of them, is this over the root of its number of examples.
TEAM_SPREAD = 0.24
# A compiled run pads to a static shape that is so many of those deviations above the busiest rank.
SHAPE_MARGIN = 2.8


@dataclass(frozen=True)
class RankRates:
    """Holds the speeds of one rank's device and network."""

    device: DeviceRates
    # An all-reduce's bus bandwidth, in bytes a second.
    bus_within_node: float
    bus_across_nodes: float
    has_graphs: bool = True


@dataclass(frozen=True)
class Workload:
    """Describes the model and the global batch of one step."""

    shape: Architecture
    examples: int
    # The mean lengths of an example.
    source_tokens: float
    target_tokens: float
    compiled: bool
    # Pretraining divides a batch by tokens, and the busiest rank has at least so many.
    # This is None for fine-tuning, which divides a batch by examples.
    longest_example: int | None = None

    @property
    def example_tokens(self) -> float:
        """Return the mean tokens of an example."""
        return self.source_tokens + self.target_tokens


@dataclass(frozen=True)
class StepTime:
    """Holds the parts of a step's time. The fields are keys of `gapsum plan --json`."""

    # The number of micro-batches.
    passes: int
    # How far the busiest rank's tokens, padding included, are above the mean of the real ones. 0.05 is 5%.
    imbalance: float
    device_seconds: float
    host_seconds: float
    # The communication that does not overlap with computation.
    exchange_seconds: float

    @property
    def seconds(self) -> float:
        """Return the whole step's time. The host works ahead of the device, so only the slower of the two counts."""
        return max(self.device_seconds, self.host_seconds) + self.exchange_seconds


def step_time(work: Workload, layout: HardwareLayout, nodes: int, token_budget: int, rates: RankRates) -> StepTime:
    """Return the time of a step on the busiest rank, for which all others wait. A micro-batch has `token_budget`."""
    shape = work.shape
    on_gpu = layout.device == "cuda"
    compiled = work.compiled and on_gpu and layout.bf16 and layout.zero_stage < 3
    tokens = _busiest_rank_tokens(work, layout.ranks, static_shape=compiled)
    # A micro-batch holds at least one whole example, even if that is above the budget.
    micro_batches = min(math.ceil(tokens / token_budget), math.ceil(tokens / work.example_tokens))

    micro_batch = micro_batch_work(shape, work.source_tokens, work.target_tokens, tokens / micro_batches, compiled)
    device_seconds_each = micro_batch.seconds(rates.device)
    if layout.activation_checkpointing:  # The forward pass, a third of the work, is done twice.
        device_seconds_each *= 4 / 3
    host_seconds_each = _host_micro_batch_seconds(shape, layout, compiled, rates.has_graphs) if on_gpu else 0.0

    spans_nodes = nodes > 1
    ring = Ring(layout.ranks, rates.bus_across_nodes if spans_nodes else rates.bus_within_node, spans_nodes)
    micro_batch_seconds = max(device_seconds_each, host_seconds_each)
    return StepTime(
        passes=micro_batches,
        imbalance=tokens * layout.ranks / (work.examples * work.example_tokens) - 1,
        device_seconds=micro_batches * device_seconds_each + _update_seconds(shape, layout, rates.device),
        host_seconds=micro_batches * host_seconds_each + HOST_STEP + _loading_seconds(work, layout.ranks),
        exchange_seconds=exposed_seconds(shape, layout, ring, micro_batches, micro_batch_seconds),
    )


def _update_seconds(shape: Architecture, layout: HardwareLayout, rates: DeviceRates) -> float:
    """Return the device's time for the optimizer."""
    owned_parameters = shape.parameters / layout.ranks if layout.zero_stage else shape.parameters
    moved_bytes = UPDATE_BYTES * owned_parameters
    if layout.accumulates_locally:  # The rank then also clears the whole fp32 gradient.
        moved_bytes += 4 * shape.parameters
    seconds = moved_bytes / rates.memory_bytes + UPDATE_KERNELS / rates.kernels
    if layout.optimizer == "muon":
        # An iteration on r rows and c columns has two matmuls of r² c multiply-adds, and one of r³.
        flops = [MUON_ITERATIONS * 2 * rows**2 * (2 * columns + rows) for rows, columns in shape.block_matrix_shapes()]
        busiest_rank_flops = max(sum(flops) / layout.ranks, max(flops))
        seconds += busiest_rank_flops / rates.matmul_flops
    return seconds


def _loading_seconds(work: Workload, ranks: int) -> float:
    """Return the host's time to load and mask a step's examples. Only pretraining's is counted."""
    if work.longest_example is None:
        return 0.0
    return HOST_TEAM_EXAMPLE * _team_examples(work, ranks) + HOST_OWN_EXAMPLE * work.examples / ranks


def _team_examples(work: Workload, ranks: int) -> float:
    """Return how many examples a team of ranks reads and divides among its members."""
    return min(max(work.examples / ranks, TEAM_EXAMPLES), work.examples)


def _busiest_rank_tokens(work: Workload, ranks: int, *, static_shape: bool) -> float:
    """Return the tokens that the busiest rank computes in a step, padding included."""
    if work.longest_example is None:
        return math.ceil(work.examples / ranks) * work.example_tokens
    team_examples = _team_examples(work, ranks)
    # The largest of n teams lies about √(2 ln n) standard deviations above their mean.
    deviations = math.sqrt(2 * math.log(work.examples / team_examples))
    if static_shape:
        deviations += SHAPE_MARGIN
    mean_tokens = work.examples * work.example_tokens / ranks
    return max(mean_tokens * (1 + deviations * TEAM_SPREAD / math.sqrt(team_examples)), work.longest_example)


def _host_micro_batch_seconds(shape: Architecture, layout: HardwareLayout, compiled: bool, has_graphs: bool) -> float:
    """Return the host's time to launch one micro-batch on a GPU."""
    if layout.zero_stage == 3:
        seconds_for_large = HOST_STAGE_3
    elif layout.zero_stage == 2:
        seconds_for_large = HOST_STAGE_2
    elif compiled and has_graphs:
        return HOST_REPLAYED
    else:
        seconds_for_large = HOST_COMPILED if compiled else HOST_EAGER
    return seconds_for_large * (shape.encoder_layers + shape.decoder_layers) / BLOCKS_OF_LARGE


def step_assumptions() -> list[str]:
    """Return the plan's sentences on how the time of a step is estimated."""
    return [
        "A step takes the longer of the device's and the host's time on the busiest rank, and then the communication "
        "that does not overlap with them. Stragglers, --offload, the slower matmuls of fp32 and the slowing of kernels "
        "by collectives are not counted.",
        "A micro-batch's element-wise bytes and its kernels follow the counts of a rehearsal of `large`. "
        f"The optimizer moves {UPDATE_BYTES} bytes for each parameter, and Muon adds its matmuls and collectives. "
        "--activation-checkpointing adds a third to a micro-batch.",
        f"For a micro-batch on a GPU the host needs {HOST_REPLAYED * 1e3:g} ms if it is replayed as a CUDA graph. "
        f"Otherwise, for {BLOCKS_OF_LARGE} blocks, it needs {HOST_COMPILED * 1e3:g} ms compiled, "
        f"{HOST_EAGER * 1e3:g} ms in eager mode, {HOST_STAGE_2 * 1e3:g} ms in ZeRO stage 2, and "
        f"{HOST_STAGE_3 * 1e3:g} ms in stage 3. A step adds {HOST_STEP * 1e3:g} ms. Loading adds "
        f"{HOST_TEAM_EXAMPLE * 1e6:g} µs for each example of the rank's team, and {HOST_OWN_EXAMPLE * 1e6:g} µs more "
        "for each that the rank keeps.",
        f"In pretraining, teams of ranks read and divide at least {TEAM_EXAMPLES} examples. The standard deviation of "
        f"a team's tokens is {TEAM_SPREAD:.0%} over the root of its examples, and a compiled run pads to "
        f"{SHAPE_MARGIN:g} such deviations above the busiest team. Fine-tuning divides a batch by examples.",
        "The fp32 gradient is reduced once a step, or from ZeRO stage 2 on in every micro-batch. Except for the first "
        f"layers, that overlaps with the backward pass, which is {BACKWARD_SHARE:.0%} of a micro-batch. Stage 1 in "
        "bf16 reduce-scatters it, and gathers the weights during the next forward pass. Otherwise it is all-reduced; "
        "stages 1 and 2 then wait for the weights once a step, and stage 3 twice a micro-batch. "
        f"Each bucket takes {HOP_SECONDS * 1e6:g} µs from one rank to the next.",
    ]
