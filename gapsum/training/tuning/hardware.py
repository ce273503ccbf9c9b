"""Measures the hardware that a job runs on: its memory, its precision and its peak speed."""

import ctypes
import dataclasses
import functools
import platform
import resource
import sys
from pathlib import Path

import torch

from gapsum.model.memory import HardwareLayout, MemoryFootprint
from gapsum.runtime.devices import known_tflops
from gapsum.runtime.machine import usable_memory
from gapsum.training.distributed.async_all_reduce import DeviceTimestamp
from gapsum.training.distributed.world import World
from gapsum.training.settings import TrainingSettings

# Equal machines report slightly different totals of memory, so the total is rounded down to a multiple of this.
_MEMORY_STEP_BYTES = 256 << 20
_TIMED_MATMULS = 8
# The numbers of two options of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def detect_layout(settings: TrainingSettings, world: World, footprint: MemoryFootprint) -> HardwareLayout:
    """Return how the run uses the hardware. The weakest rank decides, so all ranks, which must all call, agree."""
    device = world.device
    if device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        memory_bytes = usable_memory() // world.local_size
        has_bf16 = False
    least_memory_bytes, all_have_bf16 = world.gather_numbers([memory_bytes, has_bf16]).amin(0).tolist()

    layout = HardwareLayout(
        device=device.type,
        memory_bytes=int(least_memory_bytes) // _MEMORY_STEP_BYTES * _MEMORY_STEP_BYTES,
        ranks=world.size,
        zero_stage=settings._lowest_zero_stage(world.size),
        bf16=bool(all_have_bf16) if settings.precision == "auto" else settings.precision == "bf16",
        offload=settings.offload,
        activation_checkpointing=settings.activation_checkpointing,
        optimizer=settings.optimizer,
    )
    if settings.zero_stage is None:
        layout = dataclasses.replace(layout, zero_stage=footprint.lowest_fitting_stage(layout))
    return layout


@functools.cache
def peak_flops(device: torch.device, bf16: bool = True) -> float:
    """Return the device's peak FLOP/s, against which the MFU is measured.

    For a known GPU in bf16 that is the maker's dense figure. Otherwise it is the speed of a large matmul.
    """
    on_gpu = device.type == "cuda"
    uses_bf16 = on_gpu and bf16
    if uses_bf16 and (tflops := known_tflops(torch.cuda.get_device_name(device))):
        return tflops * 1e12

    size = 8192 if on_gpu else 1024
    matrix = torch.full((size, size), 0.1, dtype=torch.bfloat16 if uses_bf16 else torch.float32, device=device)
    timings = []
    for _ in range(_TIMED_MATMULS):
        start = DeviceTimestamp(device)
        torch.mm(matrix, matrix)
        end = DeviceTimestamp(device)
        end.wait()
        timings.append(end.seconds_since(start))
    return 2 * size**3 / min(timings)


def peak_memory_bytes(device: torch.device) -> int:
    """Return the most memory that this process has used so far: in tensors on a GPU, and in all on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` begins at the size of the process that started this one.
    _, _, after_label = Path("/proc/self/status").read_text().partition("VmHWM:")
    kilobytes = int(after_label.split()[0])
    return 1024 * kilobytes


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, which speeds up training on a CPU.

    By default glibc returns each large tensor's memory to the system, and the next tensor faults its pages in again.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
