"""How long a training step takes: the device's work, the host's, and the exchange of gradients."""

import math
from dataclasses import dataclass

from cluster.planning.exchange_time import BACKWARD_SHARE, HOP_SECONDS, Ring, exposed_seconds
from cluster.planning.pass_time import DeviceRates, pass_work
from gapsum.model.architecture import Architecture
from gapsum.model.memory import HardwareLayout
from gapsum.training.costs import TEAM_EXAMPLES

# The optimizer moves so many bytes for each parameter that a rank owns, in about so many kernels.
UPDATE_BYTES, UPDATE_KERNELS = 32, 100
# Muon's Newton-Schulz iterations.
MUON_ITERATIONS = 5

# Host seconds for a pass that is replayed as one CUDA graph.
HOST_REPLAYED = 0.001
# For any other pass of `large`. These grow with the blocks.
HOST_COMPILED, HOST_EAGER, HOST_STAGE_2, HOST_STAGE_3 = 0.055, 0.085, 0.160, 0.700
BLOCKS_OF_LARGE = 32
# For the optimizer and the exchange of one step; for each example of a team, and more for each of a rank's own.
HOST_STEP, HOST_TEAM_EXAMPLE, HOST_OWN_EXAMPLE = 0.010, 25e-6, 50e-6

# The standard deviation of a team's tokens, as a share of them, times the root of its examples.
TEAM_SPREAD = 0.24
# How many of those deviations the static shape leaves above the busiest rank.
SHAPE_MARGIN = 2.8


@dataclass(frozen=True)
class Rates:
    """Of one rank, in a second."""

    device: DeviceRates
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
    # What the passes do not hide.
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

    one_pass = pass_work(shape, work.source_tokens, work.target_tokens, tokens / passes, compiled)
    pass_seconds = one_pass.seconds(rates.device)
    pass_seconds *= 4 / 3 if layout.activation_checkpointing else 1
    host_pass = _host_pass(shape, layout, compiled, rates.has_graphs) if on_gpu else 0.0
    ring = Ring(layout.ranks, rates.bus_across_nodes if nodes > 1 else rates.bus_within_node, nodes > 1)
    return StepTime(
        passes=passes,
        imbalance=tokens * layout.ranks / (work.examples * example_tokens) - 1,
        device_seconds=passes * pass_seconds + _update_seconds(shape, layout, rates.device),
        host_seconds=passes * host_pass + HOST_STEP + _loading_seconds(work, layout.ranks),
        exchange_seconds=exposed_seconds(shape, layout, ring, passes, max(pass_seconds, host_pass)),
    )


def _update_seconds(shape: Architecture, layout: HardwareLayout, rates: DeviceRates) -> float:
    owned = shape.parameters / (layout.ranks if layout.zero_stage else 1)
    cleared = 4 * shape.parameters if layout.has_local_passes else 0  # The whole fp32 gradient.
    seconds = (UPDATE_BYTES * owned + cleared) / rates.memory_bytes + UPDATE_KERNELS / rates.kernels
    if layout.optimizer == "muon":
        # An iteration on r rows and c columns has two matmuls of r² c multiply-adds, and one of r³.
        flops = [MUON_ITERATIONS * 2 * rows**2 * (2 * columns + rows) for rows, columns in shape.block_matrices()]
        seconds += max(sum(flops) / layout.ranks, max(flops)) / rates.matmul_flops
    return seconds


def _loading_seconds(work: Workload, ranks: int) -> float:
    if work.longest_example is None:
        return 0.0
    return HOST_TEAM_EXAMPLE * _team_examples(work, ranks) + HOST_OWN_EXAMPLE * work.examples / ranks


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


def step_assumptions() -> list[str]:
    return [
        "A step takes the longer of the device's and the host's time on the busiest rank, and then the exchange that "
        "is not hidden. Stragglers, --offload, the slower matmuls of fp32 and what collectives take from the kernels "
        "beside them are not counted.",
        "A pass's element-wise bytes and its kernels follow the counts of a rehearsal of `large`. "
        f"The optimizer moves {UPDATE_BYTES} bytes for each parameter, and Muon adds its matmuls and its exchange. "
        "--activation-checkpointing adds a third to a pass.",
        f"For a pass on a GPU the host needs {HOST_REPLAYED * 1e3:g} ms if it is replayed as a graph. Otherwise, for "
        f"{BLOCKS_OF_LARGE} blocks, it needs {HOST_COMPILED * 1e3:g} ms compiled, {HOST_EAGER * 1e3:g} ms not, "
        f"{HOST_STAGE_2 * 1e3:g} ms in stage 2, and {HOST_STAGE_3 * 1e3:g} ms in stage 3. "
        f"A step adds {HOST_STEP * 1e3:g} ms, an example of the team {HOST_TEAM_EXAMPLE * 1e6:g} µs, "
        f"and a rank's own {HOST_OWN_EXAMPLE * 1e6:g} µs more.",
        f"In pretraining, teams of ranks read and share out at least {TEAM_EXAMPLES} examples. A team's tokens spread "
        f"by {TEAM_SPREAD:.0%} over the root of its examples, and the static shape lies {SHAPE_MARGIN:g} such spreads "
        "above the busiest team. Fine-tuning divides a batch by examples.",
        "The fp32 gradient is reduced once a step, or from stage 2 on in every pass, and but for the first layers' "
        f"behind the last {BACKWARD_SHARE:.0%} of the pass. Stage 1 in bf16 reduces it to its owners, and gathers the "
        "weights behind the next pass. Otherwise it is all-reduced; stages 1 and 2 then wait for the weights once a "
        f"step, and stage 3 twice a pass. Each bucket takes {HOP_SECONDS * 1e6:g} µs from one rank to the next.",
    ]
