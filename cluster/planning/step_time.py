"""How long a training step takes: the device's work, the host's, and the exchange of gradients."""

import math
from dataclasses import dataclass

from gapsum.model.architecture import Architecture
from gapsum.model.memory import HardwareLayout
from gapsum.training.costs import TEAM_EXAMPLES

# The share of its peak that a device reaches within a pass, compiled and not. See docs/reference/performance.md.
COMPILED_SHARE, EAGER_SHARE = 0.39, 0.29
# Bytes that move for each parameter: in a pass however few its tokens, and in the optimizer's step.
PASS_BYTES, UPDATE_BYTES = 16, 32
# The part of a pass that goes backward, behind which gradients can travel.
BACKWARD_SHARE = 2 / 3

# Host seconds for a pass that is replayed as one CUDA graph.
HOST_REPLAYED = 0.001
# For any other pass of `large`. These grow with the blocks.
HOST_COMPILED, HOST_EAGER, HOST_STAGE_2, HOST_STAGE_3 = 0.055, 0.085, 0.160, 0.700
BLOCKS_OF_LARGE = 32
# For the optimizer and the exchange of one step, and for each example that the loader masks.
HOST_STEP, HOST_EXAMPLE = 0.010, 0.0001

# The standard deviation of a team's tokens, as a share of them, times the root of its examples.
TEAM_SPREAD = 0.24
# How many of those deviations the static shape leaves above the busiest rank.
SHAPE_MARGIN = 2.8


@dataclass(frozen=True)
class Rates:
    """Of one rank, in a second."""

    compiled_flops: float
    eager_flops: float
    memory_bytes: float
    # An all-reduce's bus bandwidth.
    bus_within_node: float
    bus_across_nodes: float
    has_graphs: bool = True


@dataclass(frozen=True)
class Workload:
    shape: Architecture
    examples: int
    # Means for an example.
    source_tokens: float
    target_tokens: float
    compiled: bool
    # Pretraining divides a batch by tokens, and no rank can get less than this. Fine-tuning divides it by examples.
    longest_example: int | None = None


@dataclass(frozen=True)
class StepTime:
    passes: int
    # The tokens that the busiest rank computes, filler included, above the mean of the real ones. 0.05 is 5%.
    imbalance: float
    device_seconds: float
    host_seconds: float
    # What the backward pass does not hide.
    exchange_seconds: float

    @property
    def seconds(self) -> float:
        """The host works ahead of the device, so the slower of the two counts."""
        return max(self.device_seconds, self.host_seconds) + self.exchange_seconds


def step_time(work: Workload, layout: HardwareLayout, nodes: int, token_budget: int, rates: Rates) -> StepTime:
    """On the busiest rank, for which all others wait."""
    shape, on_gpu, stage = work.shape, layout.device == "cuda", layout.zero_stage
    compiled = work.compiled and on_gpu and layout.bf16 and stage < 3
    example_tokens = work.source_tokens + work.target_tokens
    tokens = _busiest_tokens(work, layout.ranks, static=compiled)
    passes = min(math.ceil(tokens / token_budget), math.ceil(tokens / example_tokens))

    flops = shape.training_flops(work.source_tokens, work.target_tokens) * tokens / example_tokens
    flops *= 4 / 3 if layout.activation_checkpointing else 1
    computing = flops / (rates.compiled_flops if compiled else rates.eager_flops)
    computing += passes * PASS_BYTES * shape.parameters / rates.memory_bytes
    updating = UPDATE_BYTES * shape.parameters / (layout.ranks if stage else 1) / rates.memory_bytes

    host_pass = _host_pass(shape, layout, compiled, rates.has_graphs) if on_gpu else 0.0
    loading = HOST_EXAMPLE * _team_examples(work, layout.ranks) if work.longest_example else 0.0
    backward = BACKWARD_SHARE * max(computing / passes, host_pass)
    bus = rates.bus_across_nodes if nodes > 1 else rates.bus_within_node
    return StepTime(
        passes=passes,
        imbalance=tokens * layout.ranks / (work.examples * example_tokens) - 1,
        device_seconds=computing + updating,
        host_seconds=passes * host_pass + HOST_STEP + loading,
        exchange_seconds=_exposed_exchange(shape, layout, passes, backward, bus),
    )


def _team_examples(work: Workload, ranks: int) -> float:
    return min(max(work.examples / ranks, TEAM_EXAMPLES), work.examples)


def _busiest_tokens(work: Workload, ranks: int, *, static: bool) -> float:
    """The largest of n teams lies about √(2 ln n) standard deviations above their mean."""
    example_tokens = work.source_tokens + work.target_tokens
    if work.longest_example is None:
        return math.ceil(work.examples / ranks) * example_tokens
    team = _team_examples(work, ranks)
    deviations = math.sqrt(2 * math.log(work.examples / team)) + SHAPE_MARGIN * static
    mean = work.examples * example_tokens / ranks
    return max(mean * (1 + deviations * TEAM_SPREAD / math.sqrt(team)), work.longest_example)


def _host_pass(shape: Architecture, layout: HardwareLayout, compiled: bool, has_graphs: bool) -> float:
    if layout.zero_stage == 3:
        of_large = HOST_STAGE_3
    elif layout.zero_stage == 2:
        of_large = HOST_STAGE_2
    elif compiled and has_graphs:
        return HOST_REPLAYED
    else:
        of_large = HOST_COMPILED if compiled else HOST_EAGER
    return of_large * (shape.encoder_layers + shape.decoder_layers) / BLOCKS_OF_LARGE


def _exposed_exchange(shape: Architecture, layout: HardwareLayout, passes: int, backward: float, bus: float) -> float:
    """On n ranks, gathering b bytes takes (n - 1) / n * b / bus, and an all-reduce twice that."""
    by_byte = (layout.ranks - 1) / layout.ranks / bus
    # The embedding table's gradient is complete only when the pass ends.
    table = shape.rows * shape.hidden
    reducing = 2 * 4 * table * by_byte + max(2 * 4 * (shape.parameters - table) * by_byte - backward, 0)
    gathering = (2 if layout.bf16 else 4) * shape.parameters * by_byte
    reductions, gatherings = ((1, 0), (1, 1), (passes, 1), (passes, 2 * passes))[layout.zero_stage]
    return reductions * reducing + gatherings * gathering


def step_assumptions() -> list[str]:
    return [
        "A step takes the longer of the device's and the host's time on the busiest rank, and then the exchange that "
        "is not hidden. Network latency, stragglers, --offload and the slower products of fp32 are not counted.",
        f"For each parameter, a pass moves {PASS_BYTES} bytes and the optimizer {UPDATE_BYTES}. "
        "--activation-checkpointing adds a third to a pass.",
        f"For a pass on a GPU the host needs {HOST_REPLAYED * 1e3:g} ms if it is replayed as a graph. Otherwise, for "
        f"{BLOCKS_OF_LARGE} blocks, it needs {HOST_COMPILED * 1e3:g} ms compiled, {HOST_EAGER * 1e3:g} ms not, "
        f"{HOST_STAGE_2 * 1e3:g} ms in stage 2, and {HOST_STAGE_3 * 1e3:g} ms in stage 3. "
        f"A step adds {HOST_STEP * 1e3:g} ms, and masking an example {HOST_EXAMPLE * 1e3:g}.",
        f"In pretraining, teams of ranks mask and share out at least {TEAM_EXAMPLES} examples. A team's tokens spread "
        f"by {TEAM_SPREAD:.0%} over the root of its examples, and the static shape lies {SHAPE_MARGIN:g} such spreads "
        "above the busiest team. Fine-tuning divides a batch by examples.",
        "The fp32 gradient is all-reduced once a step, or from stage 2 on in every pass, and but for the embedding "
        f"table's behind the last {BACKWARD_SHARE:.0%} of the pass. Stages 1 and 2 gather the weights once a step, "
        "and stage 3 twice a pass.",
    ]
