"""Calls to Slurm's command-line tools."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from gapsum.runtime.errors import GapsumError, JobFailedError

USUAL_ARRAY_SIZE = 1001
_PATIENCE_SECONDS = 120
_NOT_OF_AN_ALLOCATION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class Queued:
    state: str
    reason: str
    script: str


def call(tool: str, *arguments: str) -> str:
    """The tool's output. Raises `GapsumError` if it is missing, and `JobFailedError` if it fails."""
    try:
        result = subprocess.run(
            [tool, *arguments],
            env=_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except FileNotFoundError:
        raise GapsumError(f"{tool} is not on the PATH. Run this on a login node of the Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise JobFailedError(f"{tool} did not answer in {_PATIENCE_SECONDS} s") from None
    if result.returncode:
        lines = os.fsdecode(result.stderr).replace(f"{tool}: error: ", "").splitlines()
        raise JobFailedError("; ".join(filter(None, lines)).rstrip(".") or f"{tool} exited with {result.returncode}")
    return os.fsdecode(result.stdout)


def _environment() -> dict[str, str]:
    """Without the user's filters, which would hide jobs, or the variables of an allocation that this runs in."""
    foreign = ("SQUEUE_", "SCANCEL_", *(("SLURM_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()))
    return {k: v for k, v in os.environ.items() if k in _NOT_OF_AN_ALLOCATION or not k.startswith(foreign)}


def on_cluster(cluster: str) -> Sequence[str]:
    return [f"--clusters={cluster}"] if cluster else []


def queue(user: int, cluster: str) -> dict[str, Queued]:
    """All of a user's jobs that Slurm remembers, by id; a task of an array is JOB_INDEX."""
    options = ("--noheader", "--all", "--array", "--states=all", f"--user={user}", "--format=%i|%T|%r|%o")
    rows = (line.split("|", 3) for line in call("squeue", *options, *on_cluster(cluster)).splitlines())
    return {row[0]: Queued(*row[1:]) for row in rows if len(row) == 4}


def shown(kind: str, name: str) -> dict[str, str]:
    """The fields of a job or a node. Of a field with spaces, only the first word."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", call("scontrol", "show", kind, name))))


def node_address(position: int) -> str:
    """Of a node of this job. Its name need not be a host name."""
    names = call("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    try:
        return shown("node", names[position]).get("NodeAddr", names[position])
    except JobFailedError:  # A site may keep that private.
        return names[position]


def largest_array() -> int:
    """1 where the site allows no arrays."""
    try:
        config = call("scontrol", "show", "config")
    except GapsumError:  # sbatch will say what is wrong.
        return USUAL_ARRAY_SIZE
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(min(map(int, limits), default=USUAL_ARRAY_SIZE), 1)
