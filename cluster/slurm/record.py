"""Defines what a Slurm job writes down, for its later attempts and for when Slurm has forgotten it.

Beside its script, each job has a folder named by its id. In that, each attempt has one named by its restart count.

JOB/record.json          the `SlurmRecord`
JOB/cancelled            `gapsum cancel` was called
JOB/ATTEMPT/signal       the batch script got a signal
JOB/ATTEMPT/stopping     the tasks have been asked to stop
JOB/ATTEMPT/exit-T-C     task T ended with code C
JOB/ATTEMPT/ray-address  the address of the Ray cluster in the allocation
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from cluster.jobs.executor import State
from cluster.jobs.restarts import RestartCounts
from gapsum.io import formats, storage

_RECORD_FILE = "record.json"
CANCELLED_FILE = "cancelled"
SIGNAL_FILE = "signal"
STOPPING_FILE = "stopping"
RAY_ADDRESS_FILE = "ray-address"
# The job tells its tasks these, since a container may start in another folder and has none of Slurm's tools to ask.
WORKING_FOLDER_VARIABLE = "GAPSUM_WORKING_FOLDER"
SECOND_NODE_VARIABLE = "GAPSUM_SECOND_NODE"


@dataclass
class SlurmRecord(RestartCounts):
    """Keeps a job's state and restart counts from one attempt to the next."""

    state: State = "waiting"

    @classmethod
    def read(cls, job_folder: Path) -> "SlurmRecord | None":
        """Return the job's record, or None if the job has never begun."""
        path = str(job_folder / _RECORD_FILE)
        if not storage.exists(path):
            return None
        return formats.SLURM_RECORD.load(cls, formats.SLURM_JOB.read(path))

    def save(self, job_folder: Path) -> None:
        """Write the record into the job's folder."""
        storage.write_json(str(job_folder / _RECORD_FILE), formats.SLURM_JOB.header | formats.SLURM_RECORD.dump(self))


def touch_marker(path: Path) -> None:
    """Create an empty file, which needs no room on a full disk. If even that fails, Slurm's own state has to do."""
    with contextlib.suppress(OSError):
        path.touch()


def record_exit_code(attempt_folder: Path, task: int, code: int) -> None:
    """Write down how a task ended."""
    touch_marker(attempt_folder / f"exit-{task}-{code}")


def read_exit_codes(attempt_folder: Path) -> dict[int, int]:
    """Return the exit codes by task. srun's own code does not tell the first failure from those that it caused."""
    codes = {}
    for name in os.listdir(attempt_folder):
        if name.startswith("exit-"):
            _, task, code = name.split("-")
            codes[int(task)] = int(code)
    return codes
