"""Reads the user's options for sbatch and srun, and merges them with those that gapsum sets."""

import re
from collections.abc import Mapping, Sequence

from gapsum.runtime.errors import GapsumError

# An option's name with its dashes, and its value if it has one.
Option = tuple[str, str | None]
Options = Mapping[str, str | None]

MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
CPU_OPTIONS = ("--cpus-per-task", "--cpus-per-gpu")
# Slurm takes only one option of each of these groups.
_EXCLUSIVE_GROUPS = (MEMORY_OPTIONS, CPU_OPTIONS, ("--requeue", "--no-requeue"))
# Each of these takes the place of the GPUs in --gres.
_GPU_OPTIONS = ("--gpus", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task")
# Slurm refuses these in a job without GPUs.
_PER_GPU_OPTIONS = ("--mem-per-gpu", "--cpus-per-gpu")

_OPTION = re.compile(r"(?:(?P<short>-[A-Za-z])[= ]?|(?:--)?(?P<long>[a-z][\w-]+)(?:[= ]|$))(?P<value>.*)")
_LONG_NAMES = {
    "-A": "--account",
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-d": "--dependency",
    "-e": "--error",
    "-G": "--gpus",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-t": "--time",
    "-W": "--wait",
}
# The options that the user may not set, each with what to do instead.
_FORBIDDEN_OPTIONS = {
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


def parse_option(text: str, flag: str) -> Option:
    """Parse one value of `flag`, which is --sbatch or --srun. It may look like `qos=high`, `--qos high` or `-C ib`."""
    match = _OPTION.fullmatch(text.strip())
    if not match or not text.isprintable():
        raise GapsumError(f"{flag} takes one option, as NAME or NAME=VALUE, not {text!r}.")
    name = f"--{match['long']}" if match["long"] else _LONG_NAMES.get(match["short"], match["short"])
    if name in _FORBIDDEN_OPTIONS:
        raise GapsumError(f"{flag} cannot set {name}. {_FORBIDDEN_OPTIONS[name]}")
    value = match["value"].strip()
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""  # As it would be in an #SBATCH line.
    if is_quoted:
        value = value[1:-1]
    return name, value or None


def merge_options(defaults: Options, user_options: Sequence[Option]) -> Options:
    """Add the user's options to `defaults`. Each replaces the earlier options that conflict with it."""
    options = dict(defaults)
    has_gpus = any("gpu" in _generic_resources(name, value) for name, value in [*defaults.items(), *user_options])
    for name, value in user_options:
        if name in _PER_GPU_OPTIONS and not has_gpus:  # One profile serves a recipe's stages with and without GPUs.
            continue
        resources = _generic_resources(name, value)
        for conflicting in _conflicting_options(name, resources):
            options.pop(conflicting, None)
        # --gres is a list, of which an option replaces only the entries for the resources that it names itself.
        kept_gres = [entry for entry in _split(options.pop("--gres", None)) if _resource_name(entry) not in resources]
        options[name] = value
        if kept_gres:
            options["--gres"] = ",".join(kept_gres + _split(options.get("--gres")))
    return options


def _conflicting_options(name: str, resources: Sequence[str]) -> Sequence[str]:
    """Return the options that Slurm refuses beside `name`, which asks for these generic resources."""
    for group in _EXCLUSIVE_GROUPS:
        if name in group:
            return group
    return ["--gpus-per-node"] if name == "--gres" and "gpu" in resources else []


def gpus_per_node(options: Options, nodes: int) -> int:
    """Return the GPUs that the options ask for on each node, or 0 if they do not say."""
    gres_gpus = [entry for entry in _split(options.get("--gres")) if _resource_name(entry) == "gpu"]
    if count := _total_count(gres_gpus or _split(options.get("--gpus-per-node"))):
        return count
    return _total_count(_split(options.get("--gpus"))) // nodes


def format_option(name: str, value: str | None) -> str:
    """Return an option as one word of a command line."""
    if value is None:
        return name
    return f"{name}={value}" if name.startswith("--") else f"{name}{value}"


def format_options(options: Options) -> list[str]:
    """Return the options as the words of a command line."""
    return [format_option(name, value) for name, value in options.items()]


def _generic_resources(name: str, value: str | None) -> list[str]:
    """Return the names of the generic resources, such as `gpu`, that an option asks for."""
    if name in _GPU_OPTIONS:
        return ["gpu"]
    if name == "--gres":
        return [_resource_name(entry) for entry in _split(value)]
    return []


def _split(value: str | None) -> list[str]:
    return value.split(",") if value else []


def _resource_name(entry: str) -> str:
    """Return `gpu` for an entry of --gres such as `gpu:a100:4`."""
    return entry.removeprefix("gres/").removeprefix("gres:").partition(":")[0]


def _total_count(entries: Sequence[str]) -> int:
    """Add up entries such as `gpu:a100:4` and `2`. An entry that does not end with a number counts as one."""
    last_parts = [entry.rpartition(":")[2] for entry in entries]
    return sum(int(part) if part.isdecimal() else 1 for part in last_parts)
