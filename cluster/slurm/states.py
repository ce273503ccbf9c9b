"""What Slurm's job states mean. One that is not named here is taken for a state in which the job has not ended."""

from collections.abc import Mapping
from typing import Literal

from cluster.jobs.executor import State

ENDS: dict[str, State] = {"COMPLETED": "finished", "CANCELLED": "cancelled"}
ENDS |= dict.fromkeys(("FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"), "failed")
ENDS |= {"PREEMPTED": "failed"}
# Its processes run, and can act on a signal.
AWAKE = ("RUNNING", "SIGNALING", "RESIZING")
ENDING = ("COMPLETING", "STAGE_OUT")
_QUEUED_AGAIN = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")

# "requeued" is by Slurm or a person, "timed out" and "evicted" are past the limit and past a preemption's grace.
Standing = Literal["running", "preempted", "timed out", "evicted", "requeued", "cancelled"]


def standing_of(job: Mapping[str, str], start: int) -> Standing:
    """From `scontrol show job`, which calls a job COMPLETING whatever is ending it."""
    state = job.get("JobState")
    preempted = job.get("PreemptTime", "None") != "None" or state == "PREEMPTED"
    if int(job.get("Restarts", 0)) > start or state in _QUEUED_AGAIN:
        return "requeued"
    if state not in (*ENDING, *ENDS):
        return "preempted" if preempted else "running"
    timed_out = state == "TIMEOUT" or job.get("Reason") == "TimeLimit"
    return "evicted" if preempted else "timed out" if timed_out else "cancelled"
