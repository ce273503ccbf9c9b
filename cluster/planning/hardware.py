"""The hardware that `gapsum plan` counts on: assumed figures, or what `gapsum doctor` has measured."""

import dataclasses
from dataclasses import dataclass

from cluster.jobs.resources import bytes_of
from cluster.planning.pass_time import ATTENTION_SHARE, KERNEL_SECONDS, MATMUL_SHARE, DeviceRates, pass_work
from cluster.planning.step_time import Rates
from gapsum.doctor.diagnosis import shape_of
from gapsum.doctor.report import Report
from gapsum.runtime.devices import DEVICES
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import C4_LENGTHS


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
    device_rates = DeviceRates(MATMUL_SHARE * peak, ATTENTION_SHARE * peak, own * 1e9, 1 / KERNEL_SECONDS)
    rates = Rates(device_rates, within * 1e9, across * 1e9)
    assumptions = [
        f"Of {peak / 1e12:g} TFLOP/s, each {device} reaches {MATMUL_SHARE:.0%} in matmuls and {ATTENTION_SHARE:.1%} in "
        f"attention. It moves {own:,} GB/s, and a kernel takes {KERNEL_SECONDS * 1e6:g} µs more. "
        "That is assumed; --doctor takes measured rates.",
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

    timed_pass = pass_work(shape_of(report.preset), *C4_LENGTHS, slowest.pass_tokens, compiled=not on_cpu)
    assumed_speed = (timed_pass.matmul_flops + timed_pass.attention_flops) / timed_pass.seconds(rates.device)
    scale = slowest.flops_per_second / assumed_speed
    rates = dataclasses.replace(rates, device=rates.device.scaled(scale), has_graphs=has_graphs)
    source = "That is assumed, since the doctor had one rank."
    if bus := report.bus_bytes_per_second:
        one_host = len({rank.host for rank in report.ranks}) == 1
        across = min(bus, rates.bus_across_nodes) if one_host else bus
        rates = dataclasses.replace(rates, bus_within_node=bus, bus_across_nodes=across)
        source = f"That is measured on {len(report.ranks):,} ranks{', but assumed across nodes' * one_host}."
    assumptions = [
        f"The slowest rank in {path} trained `{report.preset}` at {slowest.flops_per_second / 1e12:.3g} TFLOP/s. "
        f"All assumed rates are scaled by {scale:.2f} to give that, for a model of any size.",
        f"{_bus_assumption(rates)} {source}",
    ]
    if not (has_graphs or on_cpu):
        assumptions.append("No pass is replayed, since not all of the doctor's ranks had CUDA graphs.")
    least_memory = min(rank.gpu_memory_bytes or rank.memory_bytes for rank in report.ranks)
    return Hardware(on_cpu, bytes_of(memory) if memory else least_memory, assumed.peak_flops, rates, assumptions)


def _bus_assumption(rates: Rates) -> str:
    within, across = rates.bus_within_node / 1e9, rates.bus_across_nodes / 1e9
    return f"An all-reduce has a bus bandwidth of {within:.3g} GB/s within a node and {across:.3g} across nodes."
