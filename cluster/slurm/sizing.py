"""Chooses CPUs and memory for jobs with GPUs that ask for none, since many sites give a task one CPU and a few GB."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage
from cluster.slurm.options import CPU_OPTIONS, MEMORY_OPTIONS, Options, format_options
from cluster.slurm.script import BatchJob, ScriptBuilder
from cluster.slurm.tools import cluster_option, run_tool
from gapsum.doctor.diagnosis import MIN_CPUS_PER_RANK, min_host_memory_bytes, timed_architecture
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from gapsum.training.costs import PlannedOutputs
from gapsum.training.settings import TrainingSettings

# The multiples of a rank's minimum that are tried, the best first. 0 leaves the choice to the site.
_MULTIPLES_OF_MINIMUM = (2, 1, 0)
_POLICY_FIELD = re.compile(r"(DefCpuPerGPU|(?:Def|Max)MemPer(?:GPU|CPU|Node)) *= *(\d+|UNLIMITED)")
_MIB_PER_UNIT = {"K": 1 / 1024, "M": 1, "": 1, "G": 1024, "T": 1024**2}


@dataclass(frozen=True, kw_only=True)
class PartitionPolicy:
    """Holds what a partition gives a job that does not ask, and its limits. A default of 0 is not set or not known."""

    default_cpus_per_gpu: float = 0
    default_mib_per_gpu: float = 0
    default_mib_per_cpu: float = 0
    default_mib_per_node: float = 0
    max_mib_per_cpu: float = math.inf
    max_mib_per_node: float = math.inf

    def default_mib(self, gpus: int, cpus: float) -> float:
        """Return the memory on each node of a job that asks for none."""
        if self.default_mib_per_gpu:
            return self.default_mib_per_gpu * gpus
        if self.default_mib_per_cpu:
            return self.default_mib_per_cpu * cpus
        return self.default_mib_per_node


class SlurmSite:
    """Asks Slurm about its partitions. Each question is asked once, since a recipe has many jobs of a few shapes."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], str | None] = {}

    def would_start(self, options: Options) -> bool:
        """Return whether `sbatch --test-only` accepts a job. That test overlooks the partition's limits on memory."""
        shape = {name: value for name, value in options.items() if name not in ("--job-name", "--array")}
        return self._ask("sbatch", "--test-only", *format_options(shape), "--wrap=true") is not None

    def policy(self, options: Options) -> PartitionPolicy:
        """Return the policy of a job's first partition, with the cluster's values where the partition has none."""
        show = ("scontrol", "--oneliner", *cluster_option(options.get("--clusters") or ""), "show")
        partition_name = (options.get("--partition") or "").partition(",")[0]
        wanted_field = f"PartitionName={partition_name}" if partition_name else "Default=YES"
        partitions = (self._ask(*show, "partition") or "").splitlines()
        partition = next((line for line in partitions if wanted_field in line.split()), "")
        config = self._ask(*show, "config") or ""
        if "OverSubscribe=EXCLUSIVE" in partition or "select/linear" in config:  # Every job gets whole nodes.
            return PartitionPolicy(default_cpus_per_gpu=math.inf, default_mib_per_gpu=math.inf)

        values = {key: float(text) if text.isdecimal() else math.inf for key, text in _POLICY_FIELD.findall(config)}
        # A partition shows UNLIMITED where it has no value of its own.
        partition_values = {key: float(text) for key, text in _POLICY_FIELD.findall(partition) if text.isdecimal()}
        values |= partition_values
        if "DefMemPerNode" in partition_values:
            values.pop("DefMemPerCPU", None)
        return PartitionPolicy(
            default_cpus_per_gpu=values.get("DefCpuPerGPU", 0),
            default_mib_per_gpu=values.get("DefMemPerGPU", 0),
            default_mib_per_cpu=values.get("DefMemPerCPU", 0),
            default_mib_per_node=values.get("DefMemPerNode", 0),
            max_mib_per_cpu=values.get("MaxMemPerCPU", math.inf),
            max_mib_per_node=values.get("MaxMemPerNode", math.inf),
        )

    def _ask(self, *command: str) -> str | None:
        """Return the tool's output, or None if it fails."""
        if command not in self._answers:
            try:
                self._answers[command] = run_tool(*command)
            except GapsumError:
                self._answers[command] = None
        return self._answers[command]


@dataclass(frozen=True)
class _Request:
    """Holds resources that a job could ask for, and whether they meet its minimum."""

    resources: Resources
    is_enough: bool


def add_cpus_and_memory(jobs: Sequence[BatchJob], builder: ScriptBuilder, site: SlurmSite | None) -> list[BatchJob]:
    """Have each job with GPUs ask for the most that `site` would start, and never for less than it would get unasked.

    A dry run has no site, and takes the largest request.
    """
    parameter_counts = {}
    # Counting parameters opens models and data, so it is done only if some job's memory depends on it.
    if any(_needs_sizing(job, builder) and not _has_memory(_effective_options(job, builder)) for job in jobs):
        parameter_counts = _count_parameters([stage for job in jobs for stage in job.stages])
    sized_jobs, undersized = [], []
    for job in jobs:
        if not _needs_sizing(job, builder):
            sized_jobs.append(job)
            continue
        request = _choose_request(job, builder, site, parameter_counts)
        sized_jobs.append(job.with_resources(request.resources))
        if not request.is_enough:
            undersized.append(job.stages[0].name)
    if undersized:
        warn(
            f"Slurm would not start {undersized[0]} with the CPUs and memory that it needs, so it gets less, "
            "and may be slow or be killed. Give --cpus and --memory, or fewer --gpus."
        )
    return sized_jobs


def _needs_sizing(job: BatchJob, builder: ScriptBuilder) -> bool:
    """Return whether the job has GPUs and shares its nodes."""
    has_whole_nodes = _effective_options(job, builder).get("--exclusive", "no") in (None, "exclusive")
    return bool(job.stages[0].resources.gpus) and not has_whole_nodes


def _has_memory(options: Options) -> bool:
    """Return whether the options already say how much memory the job gets."""
    return any(name in options for name in (*MEMORY_OPTIONS, "--mem-per-node"))


def _effective_options(job: BatchJob, builder: ScriptBuilder) -> Options:
    """Return the job's options with those from SBATCH_ variables, which an option chosen here would override."""
    options: dict[str, str | None] = {}
    for variable, value in os.environ.items():
        if variable.startswith("SBATCH_"):
            name = variable.removeprefix("SBATCH_").lower().replace("_", "-")
            options[f"--{name}"] = value or None
    return {**options, **builder.sbatch_options(job)}


def _choose_request(
    job: BatchJob, builder: ScriptBuilder, site: SlurmSite | None, parameter_counts: Mapping[str, int]
) -> _Request:
    """Return the largest request that the site would start, or else what the job asked for itself."""
    options = _effective_options(job, builder)
    policy = site.policy(options) if site else PartitionPolicy()
    for request in _possible_requests(job, options, policy, parameter_counts):
        if site is None or request.resources == job.stages[0].resources:
            break
        if site.would_start(builder.sbatch_options(job.with_resources(request.resources))):
            break
    return request


def _possible_requests(
    job: BatchJob, options: Options, policy: PartitionPolicy, parameter_counts: Mapping[str, int]
) -> Iterator[_Request]:
    """Yield the requests within the partition's limits on memory, the largest first. The last is the job's own."""
    asked, ranks = job.stages[0].resources, job.stages[0].ranks_per_node
    gpus = asked.gpus or 0
    # What the user has chosen has a minimum of 0, and so is left as it is.
    user_chose_cpus = any(name in options for name in (*CPU_OPTIONS, "--mincpus"))
    min_cpus = 0 if user_chose_cpus else ranks * MIN_CPUS_PER_RANK["cuda"]
    if _has_memory(options):
        min_mib = 0.0
        mib_per_cpu = _parse_mib(options.get("--mem-per-cpu"))
    else:
        min_mib = max(_min_node_bytes(stage, parameter_counts.get(stage.name)) for stage in job.stages) / 2**20
        mib_per_cpu = policy.default_mib_per_cpu
    default_cpus = asked.cpus or max(policy.default_cpus_per_gpu * gpus, ranks)

    for memory_multiple, cpu_multiple in itertools.product(_MULTIPLES_OF_MINIMUM, repeat=2):
        cpus = max(cpu_multiple * min_cpus, default_cpus)
        if cpus > default_cpus and mib_per_cpu * cpus > policy.max_mib_per_node:
            continue  # Memory that is counted by the CPU would grow beyond the limit.
        wanted_mib = math.ceil(memory_multiple * min_mib / 1024) * 1024
        mib = min(wanted_mib, policy.max_mib_per_cpu * cpus, policy.max_mib_per_node)
        default_mib = policy.default_mib(gpus, cpus)
        above_defaults = Resources(
            cpus=int(cpus) if cpus > default_cpus else None,
            memory=f"{mib:.0f}M" if mib > default_mib else None,
        )
        is_enough = cpus >= min_cpus and max(mib, default_mib) >= min_mib
        yield _Request(asked._with_defaults(above_defaults), is_enough)


def _parse_mib(size: str | None) -> float:
    """Convert a size to MiB as Slurm reads it, or return 0 if there is none."""
    match = re.match(r"(\d+)([KMGT]?)", (size or "").upper())
    if not match:
        return 0
    amount, unit = match.groups()
    return int(amount) * _MIB_PER_UNIT[unit]


def _min_node_bytes(stage: Stage, parameters: int | None) -> float:
    """Return the least memory that the stage needs on a node. A model of unknown size counts as the paper's large."""
    parameters = parameters or timed_architecture("large").parameters
    needed = stage.ranks_per_node * min_host_memory_bytes("cuda", parameters)
    if isinstance(stage.settings, TrainingSettings) and stage.settings.offload:
        # The node's part of the model is then updated on its CPUs.
        needed += min_host_memory_bytes("cpu", parameters / (stage.resources.nodes or 1))
    return needed


def _count_parameters(stages: Sequence[Stage]) -> dict[str, int]:
    """Return the parameters of each training stage's model by the stage's name, as `gapsum plan` counts them."""
    planned = PlannedOutputs()
    counts = {}
    for stage in stages:
        command, settings = stage.parsed
        if stage.kind == "ranks" and command.costs:
            with contextlib.suppress(GapsumError):
                counts[stage.name] = max(cost.shape.parameters for cost in command.costs(settings, planned))
    return counts
