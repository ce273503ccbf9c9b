"""`gapsum submit ray`: all stages go to one driver job, which runs them. Needs neither Ray nor torch."""

import collections
import os
import re
import shlex
import sys
import time
import uuid
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.jobs.executor import LIVE, Executor, Handle, State, SubmitSettings, read_log
from cluster.jobs.resources import bytes_of, seconds_of
from cluster.jobs.stage import Stage, ranks_on_each_node
from cluster.jobs.submit import command_for
from cluster.ray_jobs.api import dashboard_address, job_details, submit_job
from cluster.ray_jobs.folder import GPU_TYPE, SAVING_SECONDS, JobFolder, JobPlan, Work
from gapsum.commands.settings import setting
from gapsum.io.folder import is_owned
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import duration, warn

_START_SECONDS = 60
# Ray would kill a job 3 s after `ray job stop`, before its stages have saved.
_ENVIRONMENT = {"PYTHONSAFEPATH": "1", "RAY_JOB_STOP_WAIT_TIME_S": str(SAVING_SECONDS + 30)}
# What becomes of the stages that a driver left open, by the status of its job.
_LEFT_OPEN: dict[str, State] = {"STOPPED": "cancelled", "FAILED": "failed", "SUCCEEDED": "unknown"}


@dataclass(frozen=True, kw_only=True)
class RaySettings(SubmitSettings):
    address: str | None = setting(
        "the cluster's dashboard (default: $RAY_API_SERVER_ADDRESS, $RAY_ADDRESS, or http://127.0.0.1:8265)",
        None,
        metavar="URL",
    )
    python: str | None = setting(
        "the Python that runs Ray on the cluster and has gapsum (default: the path of this one)", None, metavar="PATH"
    )
    env: tuple[str, ...] = setting(
        "a variable for the job's processes; a NAME alone takes its value here; may be repeated",
        (),
        repeated=True,
        metavar="NAME[=VALUE]",
    )
    gpu_type: str | None = setting("take GPUs of this Ray accelerator type only, such as H100", None, metavar="TYPE")

    def _check_together(self) -> None:
        super()._check_together()
        if bad := [item for item in self.env if not item.partition("=")[0].isidentifier()]:
            raise GapsumError(f"--env must be NAME=VALUE or NAME, not '{bad[0]}'.")


class RayJobs(Executor[RaySettings]):
    Settings = RaySettings

    def describe(self, stages: Sequence[Stage], workplace: str) -> str:
        lines = [
            f"# One Ray job at {dashboard_address(self.settings.address)} runs these stages in {os.getcwd()}",
            f"# Restarts of each: {self.max_restarts}. Cells of a sweep at once: {self.at_once}.",
            f"# Entrypoint: {self._entrypoint(os.path.join(workplace, 'ray', 'JOB'))}",
            f"# Variables: {', '.join(self._environment())}",
        ]
        for work in (self._work(stage, workplace) for stage in stages):
            facts = [
                f"the cluster's {'GPUs' if 'GPU' in work.resources else 'CPUs'}" if work.kind == "ray" else work.needs()
            ]
            facts += [f"{work.nodes * work.ranks} rank(s)"] if work.kind == "ranks" else []
            facts += [f"at most {duration(work.seconds)} at a time"] if work.seconds else []
            facts += [f"after {', '.join(work.after)}"] if work.after else []
            lines += ["", f"# {work.name}: {'; '.join(facts)}", f"gapsum {shlex.join(work.arguments)}"]
        return "\n".join(lines)

    def submit(self, stages: Sequence[Stage], workplace: str) -> dict[str, Handle]:
        address, environment = dashboard_address(self.settings.address), self._environment()
        name = f"gapsum-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        job_details(address, name)  # A wrong address or token shows before anything is written.
        folder = JobFolder(os.path.join(workplace, "ray", name))
        works = [self._work(stage, workplace) for stage in stages]
        limits = {"at_once": self.at_once, "max_restarts": self.max_restarts}
        folder.save_plan(JobPlan(working_folder=os.getcwd(), variables=list(environment), stages=works, **limits))
        try:
            submit_job(address, name, self._entrypoint(folder.path), environment)
            self._await_driver(address, name, folder)
        except BaseException:
            folder.ask_to_cancel(range(len(works)))  # Ray may have taken the job all the same.
            raise
        job = {"address": address, "job": name, "folder": folder.path}
        return {work.name: job | {"number": number, "log": work.log} for number, work in enumerate(works)}

    def _await_driver(self, address: str, name: str, folder: JobFolder) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while folder.states() is None and time.monotonic() < deadline:
            details = job_details(address, name) or {}
            if details.get("status") in ("FAILED", "STOPPED") and folder.states() is None:
                raise JobFailedError(
                    f"The job could not start on the cluster: {_last_words(details)}\nEvery node needs gapsum in "
                    f"{self.settings.python or sys.executable} (see --python), and must share {folder.path}"
                )
            time.sleep(0.5)

    def _entrypoint(self, folder: str) -> str:
        python = self.settings.python or sys.executable
        return f"exec {shlex.join([python, '-P', '-m', 'cluster.ray_jobs.driver', folder])}"

    def _environment(self) -> dict[str, str]:
        given = {}
        for name, equals, value in (item.partition("=") for item in self.settings.env):
            if not equals and name not in os.environ:
                raise GapsumError(f"--env {name}: that variable is not set here. Set it, or give {name}=VALUE.")
            given[name] = value if equals else os.environ[name]
        return _ENVIRONMENT | given

    def _work(self, stage: Stage, workplace: str) -> Work:
        asked, settings = stage.resources, stage.parsed[1]
        nodes, ranks = asked.nodes or 1, ranks_on_each_node(stage)
        resources: dict[str, float] = {"CPU": asked.cpus or ranks}
        if asked.gpus:
            resources["GPU"] = asked.gpus
            resources |= {GPU_TYPE + self.settings.gpu_type: 0.001} if self.settings.gpu_type else {}
        if asked.memory:
            resources["memory"] = bytes_of(asked.memory)
        added = []
        if stage.kind == "ranks" and settings.processes is None:
            added.append(f"--processes={ranks}")
        if stage.kind == "ray":
            added += [] if settings.ray_address else ["--ray-address=auto"]
            if stage.uses_gpus and not asked.gpus and not settings.device:
                added.append("--device=cpu")
            if workers := settings.workers or nodes * (asked.gpus or asked.cpus or 0):
                added.append(f"--workers={workers}")
        readable = re.sub(r"[^\w.-]+", "_", stage.name, flags=re.ASCII)[:150]
        return Work(
            name=stage.name,
            arguments=[stage.arguments[0], *added, *stage.arguments[1:]],
            kind=stage.kind,
            folder=stage.folder,
            log=os.path.join(workplace, "ray", f"{readable}-{zlib.crc32(ascii(stage.name).encode()):08x}.log"),
            after=stage.after,
            despite_failures=stage.despite_failures,
            family=stage.family,
            nodes=nodes,
            ranks=ranks,
            resources=resources,
            seconds=seconds_of(asked.time) if asked.time else None,
            is_check=stage.is_check,
        )

    @staticmethod
    def states(handles: Sequence[Handle]) -> list[State]:
        jobs = {handle["folder"]: handle for handle in handles}
        states = {folder: _states_in(handle) for folder, handle in jobs.items()}
        return [states[handle["folder"]][handle["number"]] for handle in handles]

    @staticmethod
    def cancel(handles: Sequence[Handle]) -> None:
        for folder in {handle["folder"] for handle in handles}:
            JobFolder(folder).ask_to_cancel(handle["number"] for handle in handles if handle["folder"] == folder)

    @staticmethod
    def log(handle: Handle) -> str:
        text, folder = read_log(handle["log"]), JobFolder(handle["folder"])
        if not is_owned(folder.path) and (states := folder.states()) and states[handle["number"]] in LIVE:
            text += f"The driver has gone; see `ray job logs {handle['job']}`. The same submission continues this.\n"
        return text


def _states_in(handle: Handle) -> Sequence[State] | Mapping[int, State]:
    """The cluster is asked only if the driver has not begun or has gone, so that a folder outlives its cluster."""
    folder = JobFolder(handle["folder"])
    driven = is_owned(folder.path)  # First, since a driver writes its last states before it leaves.
    states = folder.states()
    if states and (driven or not set(states) & set(LIVE)):
        return states
    left_open: State | None = "unknown"
    try:
        if details := job_details(handle["address"], handle["job"]):
            left_open = _LEFT_OPEN.get(details["status"])
    except GapsumError as error:
        warn(str(error))
    settled = {n: state for n, state in enumerate(folder.states() or ()) if not left_open or state not in LIVE}
    return collections.defaultdict(lambda: left_open or "waiting", settled)


def _last_words(details: dict[str, Any]) -> str:
    return (details.get("message") or details["status"]).strip().rpartition("\n")[2][:500]


COMMAND = command_for("ray", RaySettings)
