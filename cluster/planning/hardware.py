"""The hardware that `gapsum plan` counts on: assumed figures, or what `gapsum doctor` has measured."""

import dataclasses
from dataclasses import dataclass

from cluster.jobs.resources import bytes_of
from cluster.planning.step_time import COMPILED_SHARE, EAGER_SHARE, PASS_BYTES, Rates
from gapsum.doctor.report import Report
from gapsum.runtime.devices import DEVICES
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True)
class Hardware:
    on_cpu: bool
    # None is a share of this machine's.
    memory_bytes: int | None
    peak_flops: float
    rates: Rates
    assumptions: list[str]


def assumed_hardware(device: str, memory: str | None, tflops: float | None) -> Hardware:
    memory, peak = memory or DEVICES[device].memory, (tflops or DEVICES[device].tflops) * 1e12
    own, within, across = DEVICES[device].bandwidths
    rates = Rates(COMPILED_SHARE * peak, EAGER_SHARE * peak, own * 1e9, within * 1e9, across * 1e9)
    assumptions = [
        f"Within a pass, each {device} reaches {COMPILED_SHARE:.0%} of {peak / 1e12:g} TFLOP/s if compiled and "
        f"{EAGER_SHARE:.0%} if not, and moves {own:,} GB/s. That is assumed; --doctor takes measured rates.",
        _bus_assumption(rates) + " That is assumed.",
    ]
    return Hardware(device == "cpu", bytes_of(memory) if memory else None, peak, rates, assumptions)


def measured_hardware(path: str, device: str, memory: str | None, tflops: float | None) -> Hardware:
    """The assumed rates, scaled so that they give the speed of the report's slowest rank."""
    report = Report.read(path)
    speeds = [rank.speed for rank in report.ranks if rank.speed]
    if len(speeds) < len(report.ranks):
        raise GapsumError(f"{path} lacks the speed of some ranks. Mend the problems in it, and run the doctor again.")
    on_cpu = report.ranks[0].gpu is None
    if device == "cpu" and not on_cpu:
        raise GapsumError(f"{path} was measured on GPUs. Leave out --device cpu.")
    slowest = min(speeds, key=lambda speed: speed.flops_per_second)
    assumed = assumed_hardware("cpu" if on_cpu else device, memory, tflops or slowest.peak_flops / 1e12)
    rates, has_graphs = assumed.rates, all(speed.fast_paths.get("cuda-graphs", "not tried") is None for speed in speeds)

    by_token = slowest.flops_per_second / slowest.tokens_per_second
    by_token /= rates.eager_flops if on_cpu else rates.compiled_flops
    by_token += PASS_BYTES * report.parameters / rates.memory_bytes / slowest.pass_tokens
    scale = by_token * slowest.tokens_per_second
    rates = dataclasses.replace(
        rates,
        compiled_flops=scale * rates.compiled_flops,
        eager_flops=scale * rates.eager_flops,
        memory_bytes=scale * rates.memory_bytes,
        has_graphs=has_graphs,
    )
    source = "That is assumed, since the doctor had one rank."
    if bus := report.bus_bytes_per_second:
        one_host = len({rank.host for rank in report.ranks}) == 1
        across = min(bus, rates.bus_across_nodes) if one_host else bus
        rates = dataclasses.replace(rates, bus_within_node=bus, bus_across_nodes=across)
        source = f"That is measured on {len(report.ranks):,} ranks{', but assumed across nodes' * one_host}."
    assumptions = [
        f"The slowest rank in {path} trained `{report.preset}` at {slowest.flops_per_second / 1e12:.3g} TFLOP/s. "
        f"That gives {rates.compiled_flops / 1e12:.3g} TFLOP/s within a compiled pass, {rates.eager_flops / 1e12:.3g} "
        f"within another, and {rates.memory_bytes / 1e9:,.0f} GB/s in memory, for a model of any size.",
        f"{_bus_assumption(rates)} {source}",
    ]
    if not (has_graphs or on_cpu):
        assumptions.append("No pass is replayed, since not all of the doctor's ranks had CUDA graphs.")
    least_memory = min(rank.gpu_memory_bytes or rank.memory_bytes for rank in report.ranks)
    return Hardware(on_cpu, bytes_of(memory) if memory else least_memory, assumed.peak_flops, rates, assumptions)


def _bus_assumption(rates: Rates) -> str:
    within, across = rates.bus_within_node / 1e9, rates.bus_across_nodes / 1e9
    return f"An all-reduce has a bus bandwidth of {within:.3g} GB/s within a node and {across:.3g} across nodes."
