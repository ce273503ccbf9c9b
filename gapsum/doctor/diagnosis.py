"""This module holds the least that training needs, and reports what falls short as problems with their remedies.

It needs no torch, so that a submission to a cluster can ask for the same minimums.
"""

import collections
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gapsum.doctor.machine import Machine
from gapsum.doctor.report import DoctorReport, RankReport
from gapsum.model.architecture import Architecture
from gapsum.model.family import architecture_of_size

# Beside a GPU, one CPU launches kernels while another loads data.
MIN_CPUS_PER_RANK = {"cpu": 1, "cuda": 2}
NETWORK_REMEDY = (
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes, and open its ports. "
    "On GPUs, NCCL_DEBUG=INFO shows which network NCCL takes; in a container, pass on the InfiniBand devices."
)

_PEGASUS_VOCAB_SIZE = 96_103
# Beside a GPU, the host holds the compiler, the initial weights and a checkpoint.
_HOST_BYTES_PER_RANK = {"cpu": 1e9, "cuda": 4e9}
_HOST_BYTES_PER_PARAMETER = {"cpu": 16, "cuda": 8}
# This gives the oldest driver for each major version of CUDA.
_MIN_DRIVER = {11: 450, 12: 525, 13: 580}
# A lower bus bandwidth, in bytes per second, is that of plain sockets, and not of NVLink, PCIe or InfiniBand.
_MIN_GPU_BUS_BANDWIDTH = 5e9
# A rank must reach this fraction of the median speed. CPUs are shared with other programs, and vary far more.
_MIN_RELATIVE_SPEED = {"cpu": 0.5, "cuda": 0.9}
# Losing this fast path is no problem, since torch's own FlashAttention-2 takes its place.
_OPTIONAL_FAST_PATHS = ("flash-attention-3",)


class Finding(NamedTuple):
    """A finding says what is wrong with one rank, and what to do about it."""

    message: str
    remedy: str


def timed_architecture(preset: str) -> Architecture:
    """Return the architecture that the doctor times for a preset, which has the PEGASUS paper's vocabulary."""
    return architecture_of_size(preset, _PEGASUS_VOCAB_SIZE)


def min_host_memory_bytes(device: str, parameters: float) -> float:
    """Return the host memory that one rank needs to train so many parameters on "cpu" or on "cuda"."""
    return _HOST_BYTES_PER_RANK[device] + _HOST_BYTES_PER_PARAMETER[device] * parameters


def diagnose_machines(machines: Sequence[Machine], preset: str | None, folder: str) -> DoctorReport:
    """Return a new report with the problems of the ranks' GPUs, CPUs and host memory."""
    device = "cuda" if any(machine.expects_gpu for machine in machines) else "cpu"
    if preset is None:
        preset = "large" if device == "cuda" else "tiny"
    report = DoctorReport(preset, timed_architecture(preset).parameters, folder, _describe_ranks(machines))
    if device == "cuda":
        _diagnose_gpus(report, machines)

    needed_bytes = min_host_memory_bytes(device, report.parameters)
    for rank in report.ranks:
        if rank.cpus < MIN_CPUS_PER_RANK[device]:
            message = f"A rank has {rank.cpus:.3g} CPU(s), and needs {MIN_CPUS_PER_RANK[device]}."
            remedy = "Ask for more with `gapsum submit --cpus`, or start fewer ranks."
            report.add_problem("cpus", message, remedy, rank.rank)
        if rank.memory_bytes < needed_bytes:
            message = (
                f"A rank has {rank.memory_bytes / 1e9:.1f} GB of host memory, "
                f"and `{preset}` needs {needed_bytes / 1e9:.1f} GB."
            )
            remedy = "Ask for more with `gapsum submit --memory`, or start fewer ranks."
            report.add_problem("memory", message, remedy, rank.rank)
    return report


def _describe_ranks(machines: Sequence[Machine]) -> list[RankReport]:
    """Return each rank's entry in the report, with its part of its host's CPUs and memory."""
    ranks = []
    cpu_sets_by_host = collections.defaultdict(list)
    for machine in machines:
        cpu_sets_by_host[machine.host].append(set(machine.cpu_ids))
    for rank, machine in enumerate(machines):
        cpu_sets = cpu_sets_by_host[machine.host]
        # A launcher may bind each rank to CPUs of its own, or let all ranks use all CPUs.
        ranks_on_same_cpus = sum(not cpu_set.isdisjoint(machine.cpu_ids) for cpu_set in cpu_sets)
        ranks_on_host = len(cpu_sets)
        ranks.append(
            RankReport(
                rank=rank,
                host=machine.host,
                torch=machine.torch,
                cuda=machine.cuda,
                driver=machine.driver,
                gpu=machine.gpu,
                gpu_memory_bytes=machine.gpu_memory_bytes,
                cpus=machine.cpus / ranks_on_same_cpus,
                memory_bytes=machine.memory_bytes // ranks_on_host,
            )
        )
    return ranks


def _diagnose_gpus(report: DoctorReport, machines: Sequence[Machine]) -> None:
    """Add a problem for each rank that has no working GPU, or that shares its GPU with another rank."""
    ranks_per_gpu = collections.Counter((machine.host, machine.gpu_id) for machine in machines)
    for rank, machine in enumerate(machines):
        if machine.gpu is None:
            message, remedy = _explain_missing_gpu(machine)
            report.add_problem("gpu", message, remedy, rank)
        elif ranks_per_gpu[machine.host, machine.gpu_id] > 1:
            report.add_problem("gpu", "Several ranks have the same GPU.", "Start one rank for each GPU.", rank)


def _explain_missing_gpu(machine: Machine) -> Finding:
    """Return why a rank has no working GPU, and the remedy."""
    if not machine.expects_gpu:
        return Finding(
            "This rank has no GPU, and other ranks have one.",
            "Ask for GPUs on every node, and check nvidia-smi on this one.",
        )

    driver = _major_version(machine.driver) if machine.driver else None
    install_advice = _install_advice(driver)
    if machine.cuda is None:
        advice = install_advice or f"update the driver to {_MIN_DRIVER[13]} or newer, and install PyPI's torch"
        return Finding(
            f"The machine has GPUs, but torch {machine.torch} is a build without CUDA.",
            f"To use them, {advice}. To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty string.",
        )

    min_driver = _MIN_DRIVER.get(_major_version(machine.cuda))
    if min_driver and driver and driver < min_driver:
        remedy = f"Update the driver to {min_driver} or newer"
        if install_advice:
            remedy += f", or {install_advice}"
        return Finding(
            f"torch {machine.torch} is built for CUDA {machine.cuda}, which needs driver {min_driver}. "
            f"This one is {machine.driver}.",
            f"{remedy}.",
        )

    remedy = (
        "Check that nvidia-smi works in the job, that CUDA_VISIBLE_DEVICES names GPUs that exist, and that nothing "
        "else holds them."
    )
    if min_driver:
        remedy += f" The driver must be {min_driver} or newer."
    remedy += (
        " For an older driver or an older GPU, install a cu12 build of the same torch, "
        "as PyTorch's own install page shows."
    )
    return Finding(f"torch {machine.torch} cannot use the GPUs: {machine.gpu_error}.", remedy)


def _install_advice(driver: int | None) -> str | None:
    """Return the advice to install a build of torch that suits the driver, or None if the driver is too old for all."""
    builds = [f"cu{cuda}" for cuda in (12, 13) if driver is None or driver >= _MIN_DRIVER[cuda]]
    if not builds:
        return None
    return f"install a {' or '.join(builds)} build of the same torch, as PyTorch's own install page shows"


def _major_version(version: str) -> int:
    return int(version.partition(".")[0])


def diagnose_bandwidth(report: DoctorReport) -> None:
    """Add a problem if the all-reduce between GPUs is too slow."""
    bandwidth = report.bus_bytes_per_second
    if bandwidth and report.ranks[0].gpu and bandwidth < _MIN_GPU_BUS_BANDWIDTH:
        gradient_bytes = 4 * report.parameters
        bytes_on_bus = 2 * (1 - 1 / len(report.ranks)) * gradient_bytes
        message = (
            f"At {bandwidth / 1e9:.2f} GB/s, the all-reduce of the gradient of `{report.preset}` "
            f"takes {bytes_on_bus / bandwidth:.2g} s in every step."
        )
        report.add_problem("all-reduce", message, NETWORK_REMEDY)


def diagnose_speeds(report: DoctorReport) -> None:
    """Add a problem for each fast path that a rank had to drop, and for each rank that is slower than the others."""
    measured = [(rank, rank.speed) for rank in report.ranks if rank.speed]
    if not measured:
        return
    median_speed = statistics.median_high(speed.tokens_per_second for _, speed in measured)
    for rank, speed in measured:
        for name, reason in speed.fast_paths.items():
            if reason and name not in _OPTIONAL_FAST_PATHS:
                message = f"The fast path '{name}' is dropped: {reason.rstrip('.')}."
                remedy = (
                    "Training works without it, but more slowly. Compiling needs a C compiler and Python's headers on "
                    "every node; otherwise try the version of torch in constraints.txt."
                )
                report.add_problem("fast paths", message, remedy, rank.rank)

        relative_speed = speed.tokens_per_second / median_speed
        if relative_speed < _MIN_RELATIVE_SPEED["cuda" if rank.gpu else "cpu"]:
            message = f"This rank runs at {relative_speed:.0%} of the median speed, and all ranks wait for the slowest."
            causes = "other processes, heat or a power cap (nvidia-smi -q)" if rank.gpu else "other processes"
            report.add_problem("speed", message, f"Look for {causes} on that host, or leave the host out.", rank.rank)
