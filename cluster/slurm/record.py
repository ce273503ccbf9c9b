"""What a Slurm job writes down, for its later starts and for when Slurm has forgotten it.

JOB/record.json        the `Record`
JOB/cancelled          from `gapsum cancel`
JOB/START/signal       the batch script got a signal
JOB/START/stopping     the tasks have been asked to stop
JOB/START/exit-T-C     task T ended with code C
JOB/START/ray-address  of the Ray cluster in the allocation
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from cluster.jobs.executor import State
from cluster.jobs.restarts import Tally
from gapsum.io import formats, storage

_FILE = "record.json"
CANCELLED, SIGNAL, STOPPING, RAY_ADDRESS = "cancelled", "signal", "stopping", "ray-address"
# Variables for the tasks. A container may start in another folder, and has none of Slurm's tools to ask.
WORKING_FOLDER, SECOND_NODE = "GAPSUM_WORKING_FOLDER", "GAPSUM_SECOND_NODE"


@dataclass
class Record(Tally):
    state: State = "waiting"

    @classmethod
    def read(cls, job: Path) -> "Record | None":
        path = str(job / _FILE)
        return formats.SLURM_RECORD.load(cls, formats.SLURM_JOB.read(path)) if storage.exists(path) else None

    def save(self, job: Path) -> None:
        storage.write_json(str(job / _FILE), formats.SLURM_JOB.header | formats.SLURM_RECORD.dump(self))


def note(path: Path) -> None:
    """An empty file needs no room on a full disk. If even that fails, Slurm's own account has to do."""
    with contextlib.suppress(OSError):
        path.touch()


def note_exit(start: Path, task: int, code: int) -> None:
    note(start / f"exit-{task}-{code}")


def exit_codes(start: Path) -> dict[int, int]:
    """By task. srun's own code does not tell the cause from the tasks that it ended in consequence."""
    names = (name.split("-") for name in os.listdir(start) if name.startswith("exit-"))
    return {int(task): int(code) for _, task, code in names}
