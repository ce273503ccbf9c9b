"""Implements `gapsum submit ray`, which hands all stages to one driver job. Needs neither Ray nor torch."""

import os
import re
import shlex
import sys
import time
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.jobs.executor import LIVE, Executor, Handle, State, SubmitSettings, any_live, read_log
from cluster.jobs.resources import memory_in_bytes, time_in_seconds
from cluster.jobs.stage import Stage
from cluster.jobs.submit import make_submit_command
from cluster.ray_jobs.api import dashboard_address, job_details, submit_job
from cluster.ray_jobs.folder import GPU_TYPE_PREFIX, SAVING_SECONDS, JobFolder, JobPlan, RayStage
from gapsum.commands.settings import setting
from gapsum.io.folder import is_owned
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import format_duration, warn

# `submit` waits so long to see whether the driver can start.
_DRIVER_START_SECONDS = 60
# By default, Ray would kill a job 3 s after `ray job stop`, before its stages have saved.
_JOB_ENVIRONMENT = {"PYTHONSAFEPATH": "1", "RAY_JOB_STOP_WAIT_TIME_S": str(SAVING_SECONDS + 30)}
# The state of the stages that a driver left open, by the status with which its Ray job ended.
_STATE_AFTER_DRIVER: dict[str, State] = {"STOPPED": "cancelled", "FAILED": "failed", "SUCCEEDED": "unknown"}


@dataclass(frozen=True, kw_only=True)
class RayJobSettings(SubmitSettings):
    """Holds the settings of `gapsum submit ray`."""

    address: str | None = setting(
        "the cluster's dashboard (default: $RAY_API_SERVER_ADDRESS, $RAY_ADDRESS, or http://127.0.0.1:8265)",
        None,
        metavar="URL",
    )
    python: str | None = setting(
        "the Python that runs Ray on the cluster and has gapsum (default: the path of this one)", None, metavar="PATH"
    )
    env: tuple[str, ...] = setting(
        "an environment variable for the job; NAME alone takes the value from this shell; may be repeated",
        (),
        repeated=True,
        metavar="NAME[=VALUE]",
    )
    gpu_type: str | None = setting("use only GPUs of this Ray accelerator type, such as H100", None, metavar="TYPE")

    def _check_together(self) -> None:
        super()._check_together()
        for assignment in self.env:
            if not assignment.partition("=")[0].isidentifier():
                raise GapsumError(f"--env must be NAME=VALUE or NAME, not '{assignment}'.")


class RayExecutor(Executor[RayJobSettings]):
    """Runs stages through Ray's Jobs API.

    A handle has the dashboard's `address`, the name of the Ray `job`, that job's `folder`, the stage's `number` in the
    plan, and the path of its `log`.
    """

    Settings = RayJobSettings

    def describe(self, stages: Sequence[Stage], jobs_folder: str) -> str:
        """Return the job's settings, and each stage's needs and command line."""
        lines = [
            f"# One Ray job at {dashboard_address(self.settings.address)} runs these stages in {os.getcwd()}",
            f"# Restarts of each: {self.max_restarts}. Cells of a sweep at once: {self.at_once}.",
            f"# Entrypoint: {self._entrypoint(os.path.join(jobs_folder, 'ray', 'JOB'))}",
            f"# Variables: {', '.join(self._environment())}",
        ]
        for stage in stages:
            lines += ["", _describe_stage(self._ray_stage(stage, jobs_folder))]
        return "\n".join(lines)

    def submit(self, stages: Sequence[Stage], jobs_folder: str) -> dict[str, Handle]:
        """Write the plan, start the driver, and wait until it has begun."""
        address = dashboard_address(self.settings.address)
        environment = self._environment()
        job_name = f"gapsum-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        job_details(address, job_name)  # This shows a wrong address or token before anything is written.

        folder = JobFolder(os.path.join(jobs_folder, "ray", job_name))
        plan = JobPlan(
            working_folder=os.getcwd(),
            at_once=self.at_once,
            max_restarts=self.max_restarts,
            variables=list(environment),
            stages=[self._ray_stage(stage, jobs_folder) for stage in stages],
        )
        folder.save_plan(plan)
        try:
            submit_job(address, job_name, self._entrypoint(folder.path), environment)
            self._wait_for_driver(address, job_name, folder)
        except BaseException:
            folder.ask_to_cancel(range(len(plan.stages)))  # Ray may have taken the job all the same.
            raise
        job = {"address": address, "job": job_name, "folder": folder.path}
        return {stage.name: job | {"number": number, "log": stage.log_path} for number, stage in enumerate(plan.stages)}

    @property
    def _python(self) -> str:
        return self.settings.python or sys.executable

    def _wait_for_driver(self, address: str, job_name: str, folder: JobFolder) -> None:
        """Raise if the Ray job ends before its driver has begun. A job that is merely slow to start is left queued."""
        deadline = time.monotonic() + _DRIVER_START_SECONDS
        while folder.states() is None and time.monotonic() < deadline:
            details = job_details(address, job_name) or {}
            if details.get("status") in ("FAILED", "STOPPED") and folder.states() is None:
                message = details.get("message") or details["status"]
                last_line = message.strip().rpartition("\n")[2][:500]
                raise JobFailedError(
                    f"The job could not start on the cluster: {last_line}\n"
                    f"Every node needs gapsum in {self._python} (see --python), and must share {folder.path}"
                )
            time.sleep(0.5)

    def _entrypoint(self, folder: str) -> str:
        return f"exec {shlex.join([self._python, '-P', '-m', 'cluster.ray_jobs.driver', folder])}"

    def _environment(self) -> dict[str, str]:
        """Return the job's environment variables, with those of --env."""
        environment = dict(_JOB_ENVIRONMENT)
        for assignment in self.settings.env:
            name, equals, value = assignment.partition("=")
            if not equals and name not in os.environ:
                raise GapsumError(f"--env {name}: that variable is not set here. Set it, or give {name}=VALUE.")
            environment[name] = value if equals else os.environ[name]
        return environment

    def _ray_stage(self, stage: Stage, jobs_folder: str) -> RayStage:
        """Put a stage into Ray's terms."""
        asked = stage.resources
        command_word, *other_words = stage.arguments
        return RayStage(
            name=stage.name,
            arguments=(command_word, *_allocation_flags(stage), *other_words),
            after=stage.after,
            despite_failures=stage.despite_failures,
            family=stage.family,
            kind=stage.kind,
            folder=stage.folder,
            ranks_per_node=stage.ranks_per_node,
            log_path=os.path.join(jobs_folder, "ray", _log_name(stage.name)),
            nodes=asked.nodes or 1,
            reserved=self._reservation(stage),
            time_limit_seconds=time_in_seconds(asked.time) if asked.time else None,
        )

    def _reservation(self, stage: Stage) -> dict[str, float]:
        """Return what the stage reserves on each node, under Ray's names."""
        asked = stage.resources
        reserved: dict[str, float] = {"CPU": asked.cpus or stage.ranks_per_node}
        if asked.gpus:
            reserved["GPU"] = asked.gpus
        if asked.gpus and self.settings.gpu_type:
            reserved[GPU_TYPE_PREFIX + self.settings.gpu_type] = 0.001  # Any amount chooses nodes of that type.
        if asked.memory:
            reserved["memory"] = memory_in_bytes(asked.memory)
        return reserved

    @staticmethod
    def states(handles: Sequence[Handle]) -> list[State]:
        """Return the states that the driver has written, corrected by Ray's if the driver has gone."""
        handle_by_job = {handle["folder"]: handle for handle in handles}
        states_by_job = {folder: _job_states(handle) for folder, handle in handle_by_job.items()}
        states = []
        for handle in handles:
            known_states, other_state = states_by_job[handle["folder"]]
            states.append(known_states.get(handle["number"], other_state))
        return states

    @staticmethod
    def cancel(handles: Sequence[Handle]) -> None:
        """Leave the driver a request to cancel the stages."""
        for folder in {handle["folder"] for handle in handles}:
            JobFolder(folder).ask_to_cancel(handle["number"] for handle in handles if handle["folder"] == folder)

    @staticmethod
    def log(handle: Handle) -> str:
        """Return the stage's log, with one more line if the driver has left the stage open."""
        text = read_log(handle["log"])
        folder = JobFolder(handle["folder"])
        if is_owned(folder.path):
            return text
        states = folder.states()
        if states and states[handle["number"]] in LIVE:
            text += f"The driver has gone; see `ray job logs {handle['job']}`. The same submission continues this.\n"
        return text


def _allocation_flags(stage: Stage) -> list[str]:
    """Return the flags that fit a command to the nodes, CPUs and GPUs that its stage gets."""
    asked, settings = stage.resources, stage.settings
    flags = []
    if stage.kind == "ranks" and settings.processes is None:
        flags.append(f"--processes={stage.ranks_per_node}")
    if stage.kind == "ray":
        if not settings.ray_address:
            flags.append("--ray-address=auto")
        if stage.uses_gpus and not asked.gpus and not settings.device:
            flags.append("--device=cpu")
        workers_per_node = asked.gpus or asked.cpus
        if settings.workers:
            flags.append(f"--workers={settings.workers}")
        elif workers_per_node:
            flags.append(f"--workers={(asked.nodes or 1) * workers_per_node}")
    return flags


def _log_name(stage_name: str) -> str:
    """Return a readable file name for a stage's log. A checksum keeps similar names apart."""
    readable = re.sub(r"[^\w.-]+", "_", stage_name, flags=re.ASCII)[:150]
    return f"{readable}-{zlib.crc32(ascii(stage_name).encode()):08x}.log"


def _describe_stage(stage: RayStage) -> str:
    """Return a comment with what the stage needs, and under it the command line."""
    if stage.kind == "ray":
        facts = ["the cluster's GPUs" if "GPU" in stage.reserved else "the cluster's CPUs"]
    else:
        facts = [stage.describe_needs()]
    if stage.kind == "ranks":
        facts.append(f"{stage.nodes * stage.ranks_per_node} rank(s)")
    if stage.time_limit_seconds:
        facts.append(f"at most {format_duration(stage.time_limit_seconds)} at a time")
    if stage.after:
        facts.append(f"after {', '.join(stage.after)}")
    return f"# {stage.name}: {'; '.join(facts)}\ngapsum {shlex.join(stage.arguments)}"


def _job_states(handle: Handle) -> tuple[dict[int, State], State]:
    """Return the known states of one Ray job's stages by number, and the state of all its other stages.

    The cluster is asked only if the driver has not begun or has gone, so that a folder outlives its cluster.
    """
    folder = JobFolder(handle["folder"])
    has_driver = is_owned(folder.path)  # This is asked first, since a driver writes its last states before it leaves.
    states = folder.states()
    if states and (has_driver or not any_live(states)):
        return dict(enumerate(states)), "unknown"

    state_of_open_stages = _state_after_driver(handle)
    latest_states = dict(enumerate(folder.states() or ()))
    if state_of_open_stages is None:
        return latest_states, "waiting"
    ended_states = {number: state for number, state in latest_states.items() if state not in LIVE}
    return ended_states, state_of_open_stages


def _state_after_driver(handle: Handle) -> State | None:
    """Ask Ray what has become of the stages that the driver left open. Return None if its job has not ended."""
    try:
        details = job_details(handle["address"], handle["job"])
    except GapsumError as error:
        warn(str(error))
        return "unknown"
    return _STATE_AFTER_DRIVER.get(details["status"]) if details else "unknown"


COMMAND = make_submit_command("ray", RayJobSettings)
