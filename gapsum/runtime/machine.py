"""What this job may use of its machine."""

import contextlib
import math
import os
from pathlib import Path


def usable_cpus() -> int:
    """The CPUs of this job, which under Slurm or in a container are fewer than the machine's."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


def usable_memory() -> int:
    """The machine's memory, or less where a container or a scheduler limits it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for file in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)
