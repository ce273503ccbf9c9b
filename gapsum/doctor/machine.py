"""What a rank can see of its machine before it meets the others."""

import os
import socket
import subprocess
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from gapsum.runtime.machine import usable_cpus, usable_memory

# Values of CUDA_VISIBLE_DEVICES that ask for no GPU. The last is Slurm's.
_HIDING = ("", "-1", "NoDevFiles")
_DRIVER_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Machine:
    host: str
    torch: str
    cuda: str | None
    driver: str | None
    # The machine or the scheduler has GPUs for this rank, whether or not torch can use them.
    expects_gpu: bool
    # Either why it cannot, or the one that it uses.
    gpu_error: str | None = None
    gpu: str | None = None
    gpu_id: str | None = None
    gpu_memory_bytes: int | None = None
    # These may be shared with the host's other ranks.
    cpu_ids: list[int]
    cpus: int
    memory_bytes: int


def this_machine(local_rank: int) -> Machine:
    driver, asked = _driver(), os.environ.get("CUDA_VISIBLE_DEVICES")
    with warnings.catch_warnings(action="ignore"):  # The report says the same, with a remedy.
        expects_gpu = asked not in _HIDING and bool(asked or driver or torch.cuda.device_count())
        gpu = _tried_gpu(local_rank) if expects_gpu else {}
    return Machine(
        host=socket.gethostname(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        driver=driver,
        expects_gpu=expects_gpu,
        cpu_ids=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0],
        cpus=usable_cpus(),
        memory_bytes=usable_memory(),
        **gpu,
    )


def _driver() -> str | None:
    """Its version, if it has a GPU. torch cannot tell, when it does not suit the driver."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_DRIVER_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return next((line.strip() for line in answer.splitlines() if line.strip().partition(".")[0].isdecimal()), None)


def _tried_gpu(local_rank: int) -> dict[str, Any]:
    try:
        torch.cuda.init()
        # Slurm and Ray may show each rank its own GPU alone.
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.ones(8, device=device).sum().item()  # A build without code for this GPU fails only here.
        it = torch.cuda.get_device_properties(device)
    except Exception as error:  # torch has several kinds for this, AssertionError among them.
        return {"gpu_error": first_line(error)}
    return {"gpu": it.name, "gpu_id": str(it.uuid), "gpu_memory_bytes": it.total_memory}


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
