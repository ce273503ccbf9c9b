"""Describes the hardware that `gapsum plan` counts on, from assumed figures or from a report of `gapsum doctor`."""

import dataclasses
from dataclasses import dataclass

from cluster.jobs.resources import memory_in_bytes
from cluster.planning.micro_batch_time import (
    ATTENTION_EFFICIENCY,
    KERNEL_SECONDS,
    MATMUL_EFFICIENCY,
    DeviceRates,
    micro_batch_work,
)
from cluster.planning.step_time import RankRates
from gapsum.doctor.diagnosis import timed_architecture
from gapsum.doctor.report import DoctorReport
from gapsum.runtime.devices import DEVICES
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import C4_LENGTHS


@dataclass(frozen=True)
class Hardware:
    """Holds the memory and the speeds of one rank's device."""

    on_cpu: bool
    # None means that the ranks on a node share as much memory as this machine has.
    memory_bytes: int | None
    peak_flops: float
    rates: RankRates
    # Sentences for the plan that say where these figures come from.
    assumptions: list[str]


def assumed_hardware(device_name: str, memory: str | None, tflops: float | None) -> Hardware:
    """Return the figures of a known device. `memory` and `tflops` replace its own."""
    device = DEVICES[device_name]
    memory = memory or device.memory
    peak_flops = (tflops or device.tflops) * 1e12
    memory_gb_per_second, within_node_gb_per_second, across_nodes_gb_per_second = device.bandwidths
    device_rates = DeviceRates(
        matmul_flops=MATMUL_EFFICIENCY * peak_flops,
        attention_flops=ATTENTION_EFFICIENCY * peak_flops,
        memory_bytes=memory_gb_per_second * 1e9,
        kernels=1 / KERNEL_SECONDS,
    )
    rates = RankRates(device_rates, within_node_gb_per_second * 1e9, across_nodes_gb_per_second * 1e9)
    assumptions = [
        f"Of {peak_flops / 1e12:g} TFLOP/s, each {device_name} reaches {MATMUL_EFFICIENCY:.0%} in matmuls and "
        f"{ATTENTION_EFFICIENCY:.1%} in attention. It moves {memory_gb_per_second:,} GB/s, and a kernel takes "
        f"{KERNEL_SECONDS * 1e6:g} µs more. That is assumed; --doctor takes measured rates.",
        f"{_describe_bus(rates)} That is assumed.",
    ]
    return Hardware(device_name == "cpu", memory_in_bytes(memory) if memory else None, peak_flops, rates, assumptions)


def measured_hardware(report_path: str, device_name: str, memory: str | None, tflops: float | None) -> Hardware:
    """Return the assumed figures, scaled so that they give the speed of the report's slowest rank."""
    report = DoctorReport.read(report_path)
    speeds = [rank.speed for rank in report.ranks if rank.speed]
    if len(speeds) < len(report.ranks):
        raise GapsumError(
            f"{report_path} lacks the speed of some ranks. Mend the problems in it, and run the doctor again."
        )
    on_cpu = report.ranks[0].gpu is None
    if device_name == "cpu" and not on_cpu:
        raise GapsumError(f"{report_path} was measured on GPUs. Leave out --device cpu.")
    slowest = min(speeds, key=lambda speed: speed.flops_per_second)
    assumed = assumed_hardware("cpu" if on_cpu else device_name, memory, tflops or slowest.peak_flops / 1e12)

    timed_work = micro_batch_work(
        timed_architecture(report.preset), *C4_LENGTHS, slowest.pass_tokens, compiled=not on_cpu
    )
    assumed_seconds = timed_work.seconds(assumed.rates.device)
    assumed_flops_per_second = (timed_work.matmul_flops + timed_work.attention_flops) / assumed_seconds
    scale = slowest.flops_per_second / assumed_flops_per_second
    # The report has None for a fast path that works, and otherwise the reason why it was dropped.
    has_graphs = all(speed.fast_paths.get("cuda-graphs", "not tried") is None for speed in speeds)
    rates = dataclasses.replace(assumed.rates, device=assumed.rates.device.scaled(scale), has_graphs=has_graphs)
    rates, bus_source = _with_measured_bus(rates, report)

    assumptions = [
        f"The slowest rank in {report_path} trained `{report.preset}` at {slowest.flops_per_second / 1e12:.3g} "
        f"TFLOP/s. All assumed rates are scaled by {scale:.2f} to give that, for a model of any size.",
        f"{_describe_bus(rates)} {bus_source}",
    ]
    if not has_graphs and not on_cpu:
        assumptions.append("No micro-batch is replayed, since not all of the doctor's ranks had CUDA graphs.")
    smallest_memory = min(rank.gpu_memory_bytes or rank.memory_bytes for rank in report.ranks)
    memory_bytes = memory_in_bytes(memory) if memory else smallest_memory
    return Hardware(on_cpu, memory_bytes, assumed.peak_flops, rates, assumptions)


def _with_measured_bus(rates: RankRates, report: DoctorReport) -> tuple[RankRates, str]:
    """Return the rates with the report's bus bandwidth, and a sentence that says how far it was measured."""
    measured = report.bus_bytes_per_second
    if not measured:
        return rates, "That is assumed, since the doctor had one rank."
    source = f"That is measured on {len(report.ranks):,} ranks"
    across_nodes = measured
    if len({rank.host for rank in report.ranks}) == 1:
        across_nodes = min(measured, rates.bus_across_nodes)
        source += ", but assumed across nodes"
    return dataclasses.replace(rates, bus_within_node=measured, bus_across_nodes=across_nodes), f"{source}."


def _describe_bus(rates: RankRates) -> str:
    within, across = rates.bus_within_node / 1e9, rates.bus_across_nodes / 1e9
    return f"An all-reduce has a bus bandwidth of {within:.3g} GB/s within a node and {across:.3g} across nodes."
