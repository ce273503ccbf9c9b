"""What a site gives a job that does not ask, and whether it would start one that does."""

import math
import re
from dataclasses import dataclass

from cluster.slurm.options import Options, as_words
from cluster.slurm.tools import call, on_cluster
from gapsum.runtime.errors import GapsumError

_TERM = re.compile(r"(DefCpuPerGPU|(?:Def|Max)MemPer(?:GPU|CPU|Node)) *= *(\d+|UNLIMITED)")


@dataclass(frozen=True)
class Terms:
    """A partition's defaults, where 0 is not set or not known, and its limits. Memory is in MiB."""

    cpus_by_gpu: float = 0
    memory_by_gpu: float = 0
    memory_by_cpu: float = 0
    memory_by_node: float = 0
    most_by_cpu: float = math.inf
    most_by_node: float = math.inf

    def usual_memory(self, gpus: int, cpus: float) -> float:
        return self.memory_by_gpu * gpus or self.memory_by_cpu * cpus or self.memory_by_node


class Site:
    """Asks Slurm each thing once, since a recipe has many jobs of a few shapes."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], str | None] = {}

    def has_room_for(self, options: Options) -> bool:
        """Slurm's test overlooks the limits on memory in `Terms`."""
        shape = {name: value for name, value in options.items() if name not in ("--job-name", "--array")}
        return self._answer("sbatch", "--test-only", *as_words(shape), "--wrap=true") is not None

    def terms(self, options: Options) -> Terms:
        """Those of the job's first partition, or else of its cluster."""
        show = ("scontrol", "--oneliner", *on_cluster(options.get("--clusters") or ""), "show")
        name = (options.get("--partition") or "").partition(",")[0]
        mark = f"PartitionName={name}" if name else "Default=YES"
        lines = (self._answer(*show, "partition") or "").splitlines()
        partition = next((line for line in lines if mark in line.split()), "")
        config = self._answer(*show, "config") or ""
        if "OverSubscribe=EXCLUSIVE" in partition or "select/linear" in config:
            return Terms(math.inf, math.inf)
        # A partition shows UNLIMITED where it has no value of its own.
        own = {key: float(value) for key, value in _TERM.findall(partition) if value.isdecimal()}
        found = {key: float(value) if value.isdecimal() else math.inf for key, value in _TERM.findall(config)} | own
        if "DefMemPerNode" in own:
            found.pop("DefMemPerCPU", None)
        defaults = (found.get(key, 0) for key in ("DefCpuPerGPU", "DefMemPerGPU", "DefMemPerCPU", "DefMemPerNode"))
        return Terms(*defaults, *(found.get(key, math.inf) for key in ("MaxMemPerCPU", "MaxMemPerNode")))

    def _answer(self, *command: str) -> str | None:
        if command not in self._answers:
            try:
                self._answers[command] = call(*command)
            except GapsumError:
                self._answers[command] = None
        return self._answers[command]
