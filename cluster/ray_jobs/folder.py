"""What `submit ray`, its driver and the workers tell each other, as files on the shared file system."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.jobs.executor import State
from gapsum.io import formats, storage
from gapsum.runtime.credentials import has_credentials, redacted

# The marks of a `Start`.
BEGUN, STOP = "begun", "stop"
# Ray gives a node with GPUs a resource whose name begins so.
GPU_TYPE = "accelerator_type:"
# From the request to stop until the kill.
SAVING_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Work:
    """A stage, with all that the cluster needs to know of its command."""

    name: str
    arguments: Sequence[str]
    kind: str = "plain"
    folder: str | None = None
    log: str
    after: Sequence[str] = ()
    despite_failures: bool = False
    family: str | None = None
    nodes: int = 1
    # On each node.
    ranks: int = 1
    # What it reserves on each node, under Ray's names. A command that uses Ray itself reserves its own.
    resources: dict[str, float]
    seconds: int | None = None
    is_check: bool = False

    def needs(self) -> str:
        amounts = [
            f"{amount / 2**30:.3g} GiB of memory" if name == "memory" else f"{amount:g} {name}{'s' * (amount > 1)}"
            for name, amount in self.resources.items()
            if not name.startswith(GPU_TYPE)
        ]
        amounts += [f"GPU type {name.removeprefix(GPU_TYPE)}" for name in self.resources if name.startswith(GPU_TYPE)]
        return f"{self.nodes} node{'s' * (self.nodes > 1)} with {', '.join(amounts)}"

    def note(self, message: str) -> None:
        with contextlib.suppress(OSError), open(self.log, "a", encoding="utf-8", errors="replace") as log:
            print(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {redacted(message)}", file=log)


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    working_folder: str
    at_once: int
    max_restarts: int
    # The names of the job's own variables. Their values, which may be secrets, are not written to disk.
    variables: Sequence[str] = ()
    stages: Sequence[Work]


@dataclass(frozen=True)
class Ending:
    """How one start of a stage ended."""

    # The command's exit code, or minus the signal that ended it. None where Ray lost the worker.
    code: int | None
    cause: str = ""
    out_of_time: bool = False


@dataclass(frozen=True)
class JobFolder:
    """The driver owns it while it lives. A stage is known by its number in the plan."""

    path: str

    def save_plan(self, plan: JobPlan) -> None:
        """The stages need their URLs whole, so a plan with credentials is for its owner's eyes only."""
        stages = [formats.RAY_STAGE.dump(work) for work in plan.stages]
        text = json.dumps({**formats.RAY_JOB.header, "contents": formats.RAY_PLAN.dump(plan) | {"stages": stages}})
        storage.write_bytes(os.path.join(self.path, "plan.json"), f"{text}\n".encode(), private=has_credentials(text))

    def plan(self) -> JobPlan:
        stored = self._read("plan.json")
        """The stages need their URLs whole, so a plan with credentials is for its owner's eyes only."""
        stages = [formats.RAY_STAGE.load(Work, work) for work in stored["stages"]]
        return formats.RAY_PLAN.load(JobPlan, stored | {"stages": stages})

    def save_states(self, states: Sequence[State]) -> None:
        self._write("states.json", list(states))

    def states(self) -> list[State] | None:
        """None until the driver has begun."""
        return self._read("states.json") if "states.json" in storage.list_names(self.path) else None

    def ask_to_cancel(self, numbers: Iterable[int]) -> None:
        """In one file, or a stage could start between the end of those that it waits for and its own cancellation."""
        self._write(f"cancel/{uuid.uuid4().hex}.json", list(numbers))

    def to_cancel(self) -> set[int]:
        names = storage.list_names(os.path.join(self.path, "cancel"))
        return {number for name in names if name.endswith(".json") for number in self._read(f"cancel/{name}")}

    def start(self, number: int, count: int) -> "Start":
        return Start(os.path.join(self.path, "starts", f"{number}-{count}"))

    def _write(self, name: str, contents: Any) -> None:
        stored = {**formats.RAY_JOB.header, "contents": contents}
        storage.write_json(os.path.join(self.path, name), stored, indent=None)

    def _read(self, name: str) -> Any:
        return formats.RAY_JOB.read(os.path.join(self.path, name))["contents"]


@dataclass(frozen=True)
class Start:
    """The folder of one start of a stage. Its marks are folders, which appear whole."""

    path: str

    def mark(self, name: str) -> None:
        storage.make_folder(os.path.join(self.path, name))

    def has(self, name: str) -> bool:
        return name in storage.list_names(self.path)  # A listing is fresher on NFS than a failed look-up.

    def log_of(self, node: int) -> str:
        """Machines that append to one file on NFS overwrite each other, so all but the first have their own."""
        return os.path.join(self.path, f"node-{node}.log")
