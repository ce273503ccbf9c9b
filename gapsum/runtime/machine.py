"""Finds out how many CPUs and how much memory this job may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cpus() -> int:
    """Return the number of this job's CPUs, which under Slurm or in a container is less than the machine's."""
    cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


def usable_memory() -> int:
    """Return the bytes of the machine's memory, or fewer where a container or a scheduler limits this job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):  # No such file, or a limit of "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _memory_limit_files() -> Iterator[Path]:
    """Yield the files that may limit the memory of this process's cgroups, or of the cgroups above them."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, _, group_path = line.split(":", 2)
        group = Path(group_path.lstrip("/"))
        for folder in (group, *group.parents):
            yield Path("/sys/fs/cgroup", folder, "memory.max")  # cgroups v2
            yield Path("/sys/fs/cgroup", "memory", folder, "memory.limit_in_bytes")  # cgroups v1
