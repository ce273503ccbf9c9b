"""A rank inspects its own machine here, before it meets the others. torch is imported only then."""

import dataclasses
import os
import socket
import subprocess
import warnings
from dataclasses import dataclass

from gapsum.runtime.errors import first_line
from gapsum.runtime.machine import usable_cpus, usable_memory

# These values of CUDA_VISIBLE_DEVICES ask for no GPU. The last is Slurm's.
_NO_GPU_VALUES = ("", "-1", "NoDevFiles")
_NVIDIA_SMI_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Machine:
    """This holds what one rank sees of its machine."""

    host: str
    # These three are versions. `cuda` is the one that torch was built for.
    torch: str
    cuda: str | None
    driver: str | None
    # The machine or the scheduler has GPUs for this rank, whether or not torch can use them.
    expects_gpu: bool
    # If so, either the first field says why torch cannot use them, or the other three describe the rank's GPU.
    gpu_error: str | None = None
    gpu: str | None = None
    gpu_id: str | None = None
    gpu_memory_bytes: int | None = None
    # These CPUs and this memory may be shared with the host's other ranks.
    cpu_ids: list[int]
    cpus: int
    memory_bytes: int


def inspect_machine(local_rank: int) -> Machine:
    """Return what this rank sees of its machine. If it should have a GPU, select that GPU and run a kernel on it."""
    import torch

    driver = _driver_version()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    with warnings.catch_warnings(action="ignore"):  # The report says the same as torch's warnings, with a remedy.
        if visible_devices in _NO_GPU_VALUES:
            expects_gpu = False
        else:
            expects_gpu = visible_devices is not None or driver is not None or torch.cuda.device_count() > 0
        machine = Machine(
            host=socket.gethostname(),
            torch=str(torch.__version__),
            cuda=torch.version.cuda,
            driver=driver,
            expects_gpu=expects_gpu,
            cpu_ids=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0],
            cpus=usable_cpus(),
            memory_bytes=usable_memory(),
        )
        return _try_gpu(machine, local_rank) if expects_gpu else machine


def _driver_version() -> str | None:
    """Return the driver's version if it has a GPU. torch cannot tell that when it does not suit the driver."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    for line in result.stdout.splitlines():
        version = line.strip()
        if version.partition(".")[0].isdecimal():
            return version
    return None


def _try_gpu(machine: Machine, local_rank: int) -> Machine:
    """Run a kernel on this rank's GPU. Return the machine with that GPU's properties, or else with the error."""
    import torch

    try:
        torch.cuda.init()
        # Slurm and Ray may show each rank only its own GPU.
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.ones(8, device=device).sum().item()  # A build without code for this GPU fails only here.
        properties = torch.cuda.get_device_properties(device)
    except Exception as error:  # torch raises several classes for this, AssertionError among them.
        return dataclasses.replace(machine, gpu_error=first_line(error))
    return dataclasses.replace(
        machine, gpu=properties.name, gpu_id=str(properties.uuid), gpu_memory_bytes=properties.total_memory
    )
