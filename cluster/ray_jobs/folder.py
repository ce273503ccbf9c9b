"""Defines the files through which `submit ray`, its driver and the workers talk, on the shared file system.

JOB/plan.json          the `JobPlan`, from `submit ray`
JOB/states.json        each stage's state, from the driver
JOB/cancel/*.json      the stages to cancel, from `gapsum cancel`
JOB/starts/N-A/        the `AttemptFolder` of attempt A at stage N
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.jobs.executor import State
from cluster.jobs.stage import Stage
from gapsum.commands.command import Kind
from gapsum.io import formats, storage
from gapsum.runtime.credentials import has_credentials, redact

# The marks in an `AttemptFolder`: a worker has begun the attempt, and the driver asks it to stop.
BEGUN, STOP = "begun", "stop"
# Ray gives a node with GPUs a resource whose name is this prefix and the GPUs' type.
GPU_TYPE_PREFIX = "accelerator_type:"
# A stage that is asked to stop gets so long to save before it is killed.
SAVING_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class RayStage(Stage):
    """Extends a `Stage` by its log and by its resources in Ray's terms, which take the place of `resources`."""

    # A `Stage` parses its command line for these three. Here they are stored, because the driver and the workers do
    # not run in the user's working folder, against which the command line's paths are resolved.
    kind: Kind = "plain"
    folder: str | None = None
    ranks_per_node: int = 1

    log_path: str
    nodes: int = 1
    # What the stage reserves on each node, under Ray's names. A command that uses Ray itself reserves its own.
    reserved: dict[str, float]
    time_limit_seconds: int | None = None

    def describe_needs(self) -> str:
        """Return what the stage needs in words, such as "2 nodes with 8 CPUs, 4 GPUs"."""
        amounts, gpu_types = [], []
        for name, amount in self.reserved.items():
            if name.startswith(GPU_TYPE_PREFIX):
                gpu_types.append(f"GPU type {name.removeprefix(GPU_TYPE_PREFIX)}")
            elif name == "memory":
                amounts.append(f"{amount / 2**30:.3g} GiB of memory")
            else:
                amounts.append(_with_unit(amount, name))
        return f"{_with_unit(self.nodes, 'node')} with {', '.join(amounts + gpu_types)}"

    def write_to_log(self, message: str) -> None:
        """Append a line with the time to the stage's log. A full disk is ignored."""
        with contextlib.suppress(OSError), open(self.log_path, "a", encoding="utf-8", errors="replace") as log:
            print(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {redact(message)}", file=log)


def _with_unit(amount: float, unit: str) -> str:
    return f"{amount:g} {unit}s" if amount > 1 else f"{amount:g} {unit}"


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """Tells the driver what to run."""

    working_folder: str
    at_once: int
    max_restarts: int
    # The names of the job's own environment variables. Their values may be secrets, and are not written to disk.
    variables: Sequence[str] = ()
    stages: Sequence[RayStage]


@dataclass(frozen=True)
class AttemptResult:
    """Says how one attempt at a stage ended."""

    # The command's exit code, or minus the signal that ended it. None if Ray lost the worker.
    exit_code: int | None
    cause: str = ""
    out_of_time: bool = False


@dataclass(frozen=True)
class AttemptFolder:
    """Holds the marks and the other nodes' logs of one attempt at a stage. A mark is a folder, which appears whole."""

    path: str

    def add_mark(self, name: str) -> None:
        """Set the mark `BEGUN` or `STOP`."""
        storage.make_folder(os.path.join(self.path, name))

    def has_mark(self, name: str) -> bool:
        """Return whether the mark is set."""
        return name in storage.list_names(self.path)  # On NFS, a listing is fresher than a failed look-up.

    def node_log_path(self, node: int) -> str:
        """Return the log of a node other than the first. On NFS, machines that append to one file lose lines."""
        return os.path.join(self.path, f"node-{node}.log")


@dataclass(frozen=True)
class JobFolder:
    """Reads and writes the files of one Ray job. The driver owns the folder while it lives.

    A stage is known by its number in the plan.
    """

    path: str

    def save_plan(self, plan: JobPlan) -> None:
        """Write the plan. The stages need their URLs whole, so only its owner may read a plan with credentials."""
        stages = [formats.RAY_STAGE.dump(stage) for stage in plan.stages]
        contents = formats.RAY_PLAN.dump(plan) | {"stages": stages}
        text = json.dumps(formats.RAY_JOB.header | {"contents": contents})
        storage.write_bytes(os.path.join(self.path, "plan.json"), f"{text}\n".encode(), private=has_credentials(text))

    def plan(self) -> JobPlan:
        """Read the plan."""
        stored_plan = self._read("plan.json")
        stages = []
        for stored in stored_plan["stages"]:
            as_tuples = {"arguments": tuple(stored["arguments"]), "after": tuple(stored["after"])}
            stages.append(formats.RAY_STAGE.load(RayStage, stored | as_tuples))
        return formats.RAY_PLAN.load(JobPlan, stored_plan | {"stages": stages})

    def save_states(self, states: Sequence[State]) -> None:
        """Write the state of each stage."""
        self._write("states.json", list(states))

    def states(self) -> list[State] | None:
        """Read the state of each stage. Return None until the driver has begun."""
        return self._read("states.json") if "states.json" in storage.list_names(self.path) else None

    def ask_to_cancel(self, numbers: Iterable[int]) -> None:
        """Ask the driver to cancel these stages.

        They go into one file. Otherwise a stage could start between the cancellation of those that it waits for and
        its own.
        """
        self._write(f"cancel/{uuid.uuid4().hex}.json", list(numbers))

    def to_cancel(self) -> set[int]:
        """Return the stages in all requests to cancel."""
        numbers: set[int] = set()
        for name in storage.list_names(os.path.join(self.path, "cancel")):
            if name.endswith(".json"):
                numbers.update(self._read(f"cancel/{name}"))
        return numbers

    def attempt_folder(self, stage_number: int, attempt_number: int) -> AttemptFolder:
        """Return the folder of one attempt at a stage."""
        return AttemptFolder(os.path.join(self.path, "starts", f"{stage_number}-{attempt_number}"))

    def _write(self, name: str, contents: Any) -> None:
        stored = formats.RAY_JOB.header | {"contents": contents}
        storage.write_json(os.path.join(self.path, name), stored, indent=None)

    def _read(self, name: str) -> Any:
        return formats.RAY_JOB.read(os.path.join(self.path, name))["contents"]
