"""CPUs and memory for jobs with GPUs that ask for none, since many sites give a task one CPU and a few GB."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage, ranks_on_each_node
from cluster.slurm.options import CPUS, MEMORY, Options
from cluster.slurm.script import Batch, Scripts
from cluster.slurm.site import Site, Terms
from gapsum.doctor.diagnosis import LEAST_CPUS, least_host_bytes, shape_of
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from gapsum.training.costs import Planned

# Multiples of the least that a rank needs, the best first. 0 leaves it to the site.
_MARGINS = (2, 1, 0)


def with_needs(batches: Sequence[Batch], scripts: Scripts, site: Site | None) -> list[Batch]:
    """Each asks for the most that `site` would start, and never for less than it would get unasked."""
    sizes = functools.cache(lambda: _parameters([stage for batch in batches for stage in batch.stages]))
    result, wanting = [], []
    for batch in batches:
        asked, options = batch.stages[0].resources, {**_from_variables(), **scripts.options(batch)}
        has_whole_nodes = options.get("--exclusive", "no") in (None, "exclusive")
        if not asked.gpus or has_whole_nodes:
            result.append(batch)
            continue
        resources, is_enough = next(
            (resources, is_enough)
            for resources, is_enough in _choices(batch, options, site.terms(options) if site else Terms(), sizes)
            if not site or resources == asked or site.has_room_for(scripts.options(batch.asking(resources)))
        )
        result.append(batch.asking(resources))
        wanting += [] if is_enough else [batch.stages[0].name]
    if wanting:
        warn(
            f"Slurm would not start {wanting[0]} with the CPUs and memory that it needs, so it gets less, "
            "and may be slow or be killed. Give --cpus and --memory, or fewer --gpus."
        )
    return result


def _choices(
    batch: Batch, options: Options, terms: Terms, sizes: Callable[[], dict[str, int]]
) -> Iterator[tuple[Resources, bool]]:
    """Within the limits on memory, and with whether each is enough. The last is what the job asked for itself."""
    asked, ranks = batch.stages[0].resources, ranks_on_each_node(batch.stages[0])
    gpus, has_memory = asked.gpus or 0, any(name in options for name in (*MEMORY, "--mem-per-node"))
    least_cpus = 0 if any(name in options for name in (*CPUS, "--mincpus")) else ranks * LEAST_CPUS["cuda"]
    least_mib = 0 if has_memory else max(_least_bytes(it, sizes().get(it.name)) for it in batch.stages) / 2**20
    usual_cpus = asked.cpus or max(terms.cpus_by_gpu * gpus, ranks)
    mib_by_cpu = _mib(options.get("--mem-per-cpu")) if has_memory else terms.memory_by_cpu
    for memory_margin, cpu_margin in itertools.product(_MARGINS, repeat=2):
        cpus = max(cpu_margin * least_cpus, usual_cpus)
        usual_mib = terms.usual_memory(gpus, cpus)
        mib = min(math.ceil(memory_margin * least_mib / 1024) * 1024, terms.most_by_cpu * cpus, terms.most_by_node)
        # Memory that is counted by the CPU grows with them.
        if cpus == usual_cpus or mib_by_cpu * cpus <= terms.most_by_node:
            derived = Resources(
                cpus=int(cpus) if cpus > usual_cpus else None, memory=f"{mib:.0f}M" if mib > usual_mib else None
            )
            yield asked._over(derived), cpus >= least_cpus and max(mib, usual_mib) >= least_mib


def _from_variables() -> Options:
    """sbatch also reads options from SBATCH_ variables, which a derived option would override."""
    given = {name.removeprefix("SBATCH_"): value for name, value in os.environ.items() if name.startswith("SBATCH_")}
    return {f"--{name.lower().replace('_', '-')}": value or None for name, value in given.items()}


def _mib(size: str | None) -> float:
    """As Slurm reads it."""
    match = re.match(r"(\d+)([KMGT]?)", (size or "").upper())
    return int(match[1]) * 1024 ** ("KMGT".index(match[2] or "M") - 1) if match else 0


def _least_bytes(stage: Stage, parameters: int | None) -> float:
    """On a node. A model of unknown size is taken for the paper's large one."""
    settings = stage.parsed[1]
    parameters = parameters or shape_of("large").parameters
    needed = ranks_on_each_node(stage) * least_host_bytes("cuda", parameters)
    if getattr(settings, "offload", False):  # The node's part of the model is then updated on its CPUs.
        needed += least_host_bytes("cpu", parameters / (stage.resources.nodes or 1))
    return needed


def _parameters(stages: Sequence[Stage]) -> dict[str, int]:
    """Of the training stages, by name, as `gapsum plan` counts them."""
    planned, counts = Planned(), {}
    for stage in stages:
        command, settings = stage.parsed
        if stage.kind == "ranks" and command.costs:
            with contextlib.suppress(GapsumError):
                counts[stage.name] = max(cost.shape.parameters for cost in command.costs(settings, planned))
    return counts
