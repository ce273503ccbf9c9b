"""Calls Slurm's command-line tools, and says what their answers mean."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cluster.jobs.executor import State
from gapsum.runtime.errors import GapsumError, JobFailedError

# Slurm's own default for the most tasks in a job array.
DEFAULT_MAX_ARRAY_SIZE = 1001
_TIMEOUT_SECONDS = 120
# These variables say which Slurm to ask and how, and do not describe an allocation.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

# Slurm's states of a job that has ended. In any other state, even an unknown one, the job has not ended.
ENDED_STATES: dict[str, State] = {
    "COMPLETED": "finished",
    "CANCELLED": "cancelled",
    "FAILED": "failed",
    "TIMEOUT": "failed",
    "NODE_FAIL": "failed",
    "OUT_OF_MEMORY": "failed",
    "BOOT_FAIL": "failed",
    "DEADLINE": "failed",
    "PREEMPTED": "failed",
}
# In these states the job's processes run, and can act on a signal.
RUNNING_STATES = ("RUNNING", "SIGNALING", "RESIZING")
ENDING_STATES = ("COMPLETING", "STAGE_OUT")
_QUEUED_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")

# What Slurm is doing with a job, as seen from inside it:
#   running    nothing
#   preempted  it has preempted the job, which is still in its grace time
#   evicted    it is ending the job after that grace time
#   timed out  it is ending the job at its time limit
#   requeued   it, or a person, has queued the job again
#   cancelled  it is ending the job for any other reason
JobCondition = Literal["running", "preempted", "evicted", "timed out", "requeued", "cancelled"]


@dataclass(frozen=True)
class QueuedJob:
    """Holds what squeue says of a job."""

    state: str
    reason: str
    script: str


def run_tool(tool: str, *arguments: str) -> str:
    """Run a tool and return its output. Raise `GapsumError` if it is missing, and `JobFailedError` if it fails."""
    try:
        result = subprocess.run(
            [tool, *arguments],
            env=_tool_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise GapsumError(f"{tool} is not on the PATH. Run this on a login node of the Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise JobFailedError(f"{tool} did not answer in {_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        lines = os.fsdecode(result.stderr).replace(f"{tool}: error: ", "").splitlines()
        message = "; ".join(line for line in lines if line).rstrip(".")
        raise JobFailedError(message or f"{tool} exited with {result.returncode}")
    return os.fsdecode(result.stdout)


def _tool_environment() -> dict[str, str]:
    """Return the environment without the user's filters, which would hide jobs, and without an allocation's values."""
    dropped_prefixes = ["SQUEUE_", "SCANCEL_"]
    if "SLURM_JOB_ID" in os.environ:
        dropped_prefixes += ["SLURM_", "SRUN_"]
    return {
        name: value
        for name, value in os.environ.items()
        if name in _CONNECTION_VARIABLES or not name.startswith(tuple(dropped_prefixes))
    }


def cluster_option(cluster: str) -> Sequence[str]:
    """Return the option that points a tool at a cluster, or no option for the default cluster, whose name is empty."""
    return [f"--clusters={cluster}"] if cluster else []


def read_queue(user: int, cluster: str) -> dict[str, QueuedJob]:
    """Return all of a user's jobs that Slurm remembers, by id. The id of an array's task is JOB_INDEX."""
    options = ("--noheader", "--all", "--array", "--states=all", f"--user={user}", "--format=%i|%T|%r|%o")
    jobs = {}
    for line in run_tool("squeue", *options, *cluster_option(cluster)).splitlines():
        fields = line.split("|", 3)
        if len(fields) == 4:
            job_id, state, reason, script = fields
            jobs[job_id] = QueuedJob(state, reason, script)
    return jobs


def _show(kind: str, name: str) -> dict[str, str]:
    """Return the fields of `scontrol show` for a job or a node. A value with spaces is cut to its first word."""
    fields: dict[str, str] = {}
    for key, value in re.findall(r"(?<!\S)(\w+)=(\S*)", run_tool("scontrol", "show", kind, name)):
        fields.setdefault(key, value)  # A later path or comment may contain what looks like the same field.
    return fields


def job_condition(job_id: str, restart_count: int) -> JobCondition:
    """Ask what Slurm is doing with a job. `restart_count` is the SLURM_RESTART_COUNT of the attempt that asks.

    The state alone does not tell, since Slurm calls a job COMPLETING whatever is ending it.
    """
    job = _show("job", job_id)
    state = job.get("JobState")
    if int(job.get("Restarts", 0)) > restart_count or state in _QUEUED_STATES:
        return "requeued"
    is_ending = state in ENDING_STATES or state in ENDED_STATES
    is_preempted = job.get("PreemptTime", "None") != "None" or state == "PREEMPTED"
    if is_preempted:
        return "evicted" if is_ending else "preempted"
    if not is_ending:
        return "running"
    if state == "TIMEOUT" or job.get("Reason") == "TimeLimit":
        return "timed out"
    return "cancelled"


def node_address(position: int) -> str:
    """Return the address of one of this job's nodes, whose name in Slurm need not be a host name."""
    name = run_tool("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[position]
    try:
        return _show("node", name).get("NodeAddr", name)
    except JobFailedError:  # A site may keep its nodes' details private.
        return name


def max_array_size() -> int:
    """Return the most tasks that the site allows in a job array, which is 1 if it allows no arrays."""
    try:
        config = run_tool("scontrol", "show", "config")
    except GapsumError:  # sbatch will say what is wrong.
        return DEFAULT_MAX_ARRAY_SIZE
    limits = [int(limit) for limit in re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)]
    return max(min(limits, default=DEFAULT_MAX_ARRAY_SIZE), 1)
