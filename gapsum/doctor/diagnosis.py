"""From what was seen to problems and their remedies."""

import collections
import statistics
from collections.abc import Sequence

from gapsum.doctor.machine import Machine
from gapsum.doctor.needs import LEAST_CPUS, least_host_bytes, shape_of
from gapsum.doctor.report import Rank, Report

# The oldest driver for each major version of CUDA.
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
# Less is the rate of plain sockets, and not of NVLink, PCIe or InfiniBand.
_LEAST_GPU_BUS = 5e9
# Of the middle rank's speed. CPUs are shared with other programs, and vary far more.
_LEAST_SPEED = {"cpu": 0.5, "cuda": 0.9}
# torch's own FlashAttention-2 takes its place.
_REPLACEABLE_PATHS = ("flash-attention-3",)

NETWORK_REMEDY = (
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes, and open its ports. "
    "On GPUs, NCCL_DEBUG=INFO shows which network NCCL takes; in a container, pass on the InfiniBand devices."
)


def first_report(machines: Sequence[Machine], preset: str | None, folder: str) -> Report:
    """Of the GPUs, the CPUs and the memory."""
    device = "cuda" if any(machine.expects_gpu for machine in machines) else "cpu"
    preset = preset or ("large" if device == "cuda" else "tiny")
    report = Report(preset, shape_of(preset).parameters, folder, _ranks(machines))
    if device == "cuda":
        _judge_gpus(report, machines)
    needed = least_host_bytes(device, report.parameters)
    for it in report.ranks:
        if it.cpus < LEAST_CPUS[device]:
            message = f"A rank has {it.cpus:.3g} CPU(s), and needs {LEAST_CPUS[device]}."
            report.add("cpus", message, "Ask for more with `gapsum submit --cpus`, or start fewer ranks.", it.rank)
        if it.memory_bytes < needed:
            message = f"A rank has {it.memory_bytes / 1e9:.1f} GB of host memory; `{preset}` needs {needed / 1e9:.1f}."
            report.add("memory", message, "Ask for more with `gapsum submit --memory`, or start fewer ranks.", it.rank)
    return report


def _ranks(machines: Sequence[Machine]) -> list[Rank]:
    """A launcher may bind each rank to CPUs of its own, or leave all to all."""
    by_host = collections.defaultdict(list)
    for it in machines:
        by_host[it.host].append(set(it.cpu_ids))
    ranks = []
    for rank, it in enumerate(machines):
        cpus = it.cpus / sum(not others.isdisjoint(it.cpu_ids) for others in by_host[it.host])
        memory = it.memory_bytes // len(by_host[it.host])
        ranks.append(Rank(rank, it.host, it.torch, it.cuda, it.driver, it.gpu, it.gpu_memory_bytes, cpus, memory))
    return ranks


def _judge_gpus(report: Report, machines: Sequence[Machine]) -> None:
    users = collections.Counter((it.host, it.gpu_id) for it in machines)
    for rank, it in enumerate(machines):
        if it.gpu is None:
            report.add("gpu", *_why_no_gpu(it), rank)
        elif users[it.host, it.gpu_id] > 1:
            report.add("gpu", "Several ranks have the same GPU.", "Start one rank for each GPU.", rank)


def _why_no_gpu(it: Machine) -> tuple[str, str]:
    if not it.expects_gpu:
        return "It has no GPU, and other ranks have.", "Ask for GPUs on every node, and check nvidia-smi on this one."
    driver = int(it.driver.partition(".")[0]) if it.driver else None
    suited = [cuda for cuda, least in _LEAST_DRIVER.items() if cuda >= 12 and (driver is None or driver >= least)]
    builds = " or ".join(f"cu{cuda}" for cuda in suited)
    install = f"install a {builds} build of the same torch, as PyTorch's own install page shows"
    if it.cuda is None:
        remedy = install if suited else f"update the driver to {_LEAST_DRIVER[13]} or newer, and install PyPI's torch"
        return (
            f"The machine has GPUs, but torch {it.torch} is a build without CUDA.",
            f"To use them, {remedy}. To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
        )
    least = _LEAST_DRIVER.get(int(it.cuda.partition(".")[0]))
    if least and driver and driver < least:
        return (
            f"torch {it.torch} is built for CUDA {it.cuda}, which needs driver {least}. This one is {it.driver}.",
            f"Update the driver to {least} or newer{f', or {install}' * bool(suited)}.",
        )
    return (
        f"torch {it.torch} cannot use the GPUs: {it.gpu_error}.",
        "See that nvidia-smi works in the job, that CUDA_VISIBLE_DEVICES names GPUs that exist, and that nothing else "
        f"holds them.{f' The driver must be {least} or newer.' * bool(least)} For an older driver or an older GPU, "
        "install a cu12 build of the same torch, as PyTorch's own install page shows.",
    )


def judge_bandwidth(report: Report) -> None:
    bus = report.bus_bytes_per_second
    if bus and report.ranks[0].gpu and bus < _LEAST_GPU_BUS:
        seconds = 2 * (1 - 1 / len(report.ranks)) * 4 * report.parameters / bus
        message = f"At {bus / 1e9:.2f} GB/s, the gradient of `{report.preset}` takes {seconds:.2g} s in every step."
        report.add("all-reduce", message, NETWORK_REMEDY)


def judge_speeds(report: Report) -> None:
    measured = [(it, it.speed) for it in report.ranks if it.speed]
    usual = statistics.median_high([speed.tokens_per_second for _, speed in measured] or [0])
    for it, speed in measured:
        for name, why in speed.fast_paths.items():
            if why and name not in _REPLACEABLE_PATHS:
                remedy = (
                    "Training works without it, but more slowly. Compiling needs a C compiler and Python's headers on "
                    "every node; otherwise try the torch of constraints.txt."
                )
                report.add("fast paths", f"The fast path '{name}' is dropped: {why.rstrip('.')}.", remedy, it.rank)
        if (share := speed.tokens_per_second / usual) < _LEAST_SPEED["cuda" if it.gpu else "cpu"]:
            causes = "other processes, heat or a power cap (nvidia-smi -q)" if it.gpu else "other processes"
            message = f"It has {share:.0%} of the middle rank's speed, and all ranks wait for the slowest."
            report.add("speed", message, f"Look for {causes} on that host, or leave the host out.", it.rank)
