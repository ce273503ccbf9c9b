"""Options of sbatch and srun: reading a user's, and putting them in the place of gapsum's."""

import re
from collections.abc import Mapping, Sequence

from gapsum.runtime.errors import GapsumError

# An option's name with its dashes, and its value if it has one.
Option = tuple[str, str | None]
Options = Mapping[str, str | None]

# Slurm takes one option of each of these groups.
MEMORY = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
CPUS = ("--cpus-per-task", "--cpus-per-gpu")
_GROUPS = (MEMORY, CPUS, ("--requeue", "--no-requeue"))
# Each takes the place of the GPUs in --gres.
_GPUS = ("--gpus", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task")
_FOR_EACH_GPU = ("--mem-per-gpu", "--cpus-per-gpu")

_OPTION = re.compile(r"(?:(-[A-Za-z])[= ]?|(?:--)?([a-z][\w-]+)(?:[= ]|$))(.*)")
_LONG_NAMES = {"-N": "nodes", "-n": "ntasks", "-c": "cpus-per-task", "-t": "time", "-o": "output", "-e": "error"}
_LONG_NAMES |= {"-a": "array", "-d": "dependency", "-W": "wait", "-J": "job-name", "-p": "partition", "-A": "account"}
_LONG_NAMES |= {"-G": "gpus", "-M": "clusters"}
_REMEDIES = {
    "--nodes": "Use --nodes.",
    "--cpus-per-task": "Use --cpus.",
    "--time": "Use --time.",
    "--wait": "Use --wait.",
    "--test-only": "Use --dry-run.",
    "--wrap": "The command goes after --.",
    "--array": "Sweeps become arrays by themselves; see --at-once.",
    **dict.fromkeys(
        ("--ntasks", "--ntasks-per-node", "--ntasks-per-gpu"), "There is a task for each of --gpus, or of --processes."
    ),
    **dict.fromkeys(("--output", "--error", "--open-mode"), "The log is kept for `gapsum logs`."),
}


def read_option(text: str, flag: str) -> Option:
    if not text.isprintable() or not (match := _OPTION.fullmatch(text.strip())):
        raise GapsumError(f"{flag} takes one option, as NAME or NAME=VALUE, not {text!r}.")
    short, long, value = match[1], match[2] or _LONG_NAMES.get(match[1]), match[3].strip()
    name = f"--{long}" if long else short
    if name in _REMEDIES:
        raise GapsumError(f"{flag} cannot set {name}. {_REMEDIES[name]}")
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":  # As it would stand in an #SBATCH line.
        value = value[1:-1]
    return name, value or None


def overridden(ours: Options, theirs: Sequence[Option]) -> Options:
    """Each of `theirs` replaces the earlier options that conflict with it."""
    options = dict(ours)
    # One profile serves all of a recipe's stages, and Slurm refuses these in a job without GPUs.
    has_gpus = any("gpu" in _resources_of(*option) for option in [*ours.items(), *theirs])
    for name, value in (option for option in theirs if has_gpus or option[0] not in _FOR_EACH_GPU):
        named = _resources_of(name, value)
        rivals = ("--gpus-per-node",) if name == "--gres" and "gpu" in named else ()
        for rival in next((group for group in _GROUPS if name in group), rivals):
            options.pop(rival, None)
        gres = [entry for entry in _entries(options.pop("--gres", None)) if _resource(entry) not in named]
        options[name] = value
        if gres:
            options["--gres"] = ",".join(gres + _entries(options.get("--gres")))
    return options


def gpus_on_each_node(options: Options, nodes: int) -> int:
    """0 where the options do not tell."""
    in_gres = [entry for entry in _entries(options.get("--gres")) if _resource(entry) == "gpu"]
    return (
        _count(in_gres or _entries(options.get("--gpus-per-node"))) or _count(_entries(options.get("--gpus"))) // nodes
    )


def as_words(options: Options) -> list[str]:
    return [name if value is None else f"{name}{'=' * name.startswith('--')}{value}" for name, value in options.items()]


def _resources_of(name: str, value: str | None) -> list[str]:
    """The generic resources that an option asks for."""
    return ["gpu"] if name in _GPUS else list(map(_resource, _entries(value))) if name == "--gres" else []


def _entries(value: str | None) -> list[str]:
    return value.split(",") if value else []


def _resource(entry: str) -> str:
    return entry.removeprefix("gres/").removeprefix("gres:").partition(":")[0]


def _count(entries: Sequence[str]) -> int:
    """Each ends with its number, or is one."""
    return sum(int(last) if (last := entry.rpartition(":")[2]).isdecimal() else 1 for entry in entries)
