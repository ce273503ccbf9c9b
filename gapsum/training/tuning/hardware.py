"""What this job runs on."""

import ctypes
import dataclasses
import functools
import platform
import resource
import sys
from pathlib import Path

import torch

from gapsum.model.memory import Footprint, HardwareLayout
from gapsum.runtime.devices import tflops_of
from gapsum.runtime.machine import usable_memory
from gapsum.training.distributed.posting import Moment
from gapsum.training.distributed.world import World
from gapsum.training.settings import TrainingSettings


def layout_of(settings: TrainingSettings, world: World, footprint: Footprint) -> HardwareLayout:
    """The same on all ranks: the weakest decides."""
    device = world.device
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        memory, has_bf16 = usable_memory() // world.local_size, False
    least_memory, all_have_bf16 = world.gather_numbers([memory, has_bf16]).amin(0).tolist()
    layout = HardwareLayout(
        device=device.type,
        memory_bytes=int(least_memory) >> 28 << 28,  # Equal machines report slightly different totals.
        ranks=world.size,
        zero_stage=settings._stage_on(world.size),
        bf16=bool(all_have_bf16) if settings.precision == "auto" else settings.precision == "bf16",
        offload=settings.offload,
        activation_checkpointing=settings.activation_checkpointing,
        optimizer=settings.optimizer,
    )
    if settings.zero_stage is not None:
        return layout
    return dataclasses.replace(layout, zero_stage=footprint.fitting_stage(layout))


@functools.cache
def peak_flops(device: torch.device, bf16: bool = True) -> float:
    """The maker's dense bf16 figure where that applies and is known, and otherwise a large matrix product's rate."""
    on_gpu = device.type == "cuda"
    if on_gpu and bf16 and (tflops := tflops_of(torch.cuda.get_device_name(device))):
        return tflops * 1e12
    size, seconds = 8192 if on_gpu else 1024, []
    matrix = torch.full((size, size), 0.1, dtype=torch.bfloat16 if on_gpu and bf16 else torch.float32, device=device)
    for _ in range(8):
        start = Moment(device)
        torch.mm(matrix, matrix)
        (end := Moment(device)).wait()
        seconds.append(end.seconds_since(start))
    return 2 * size**3 / min(seconds)


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system when it is freed, and the next one faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**28)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure begins at the size of the process that started this one.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
