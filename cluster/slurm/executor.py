"""Implements `gapsum submit slurm`, which queues stages as batch jobs and job arrays."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from cluster.jobs.executor import LIVE, Executor, Handle, State, read_log
from cluster.jobs.stage import Stage, check_ranks, fetch_inputs
from cluster.jobs.submit import make_submit_command
from cluster.slurm.options import format_options, gpus_per_node, merge_options
from cluster.slurm.record import CANCELLED_FILE, SlurmRecord, touch_marker
from cluster.slurm.script import BatchJob, ScriptBuilder, dependency_of, group_into_jobs
from cluster.slurm.settings import SlurmSettings
from cluster.slurm.sizing import SlurmSite, add_cpus_and_memory
from cluster.slurm.tools import (
    DEFAULT_MAX_ARRAY_SIZE,
    ENDED_STATES,
    ENDING_STATES,
    RUNNING_STATES,
    QueuedJob,
    cluster_option,
    max_array_size,
    read_queue,
    run_tool,
)
from gapsum.io import storage
from gapsum.io.folder import JOBS_FOLDER
from gapsum.runtime.credentials import has_credentials
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import say, warn

# These are squeue's reasons for a job that asks for more than any one job may have.
_OVER_A_LIMIT = re.compile(r"Partition(NodeLimit|TimeLimit|Config)|MaxMemPerLimit|(QOS|Assoc)Max\w+Per(Job|Node)\w*")

_warn_once = functools.cache(warn)


class SlurmExecutor(Executor[SlurmSettings]):
    """Runs stages on Slurm. A handle has the `job` id, the `cluster` and `user` to ask about, and the `script` path."""

    Settings = SlurmSettings

    def describe(self, stages: Sequence[Stage], jobs_folder: str) -> str:
        """Return the scripts, with names in angle brackets for the ids that the jobs would get."""
        builder = self._script_builder(stages, jobs_folder)
        jobs = add_cpus_and_memory(self._batch_jobs(stages, DEFAULT_MAX_ARRAY_SIZE), builder, site=None)
        placeholder_ids = {job.name: f"<{job.name}>" for job in jobs}
        scripts = []
        for job in jobs:
            heading = f"# ==> {job.name}.sbatch <==\n" if len(jobs) > 1 else ""
            scripts.append(heading + builder.script(job, dependency_of(job, jobs, placeholder_ids)))
        return "\n".join(scripts).rstrip()

    def submit(self, stages: Sequence[Stage], jobs_folder: str) -> dict[str, Handle]:
        """Download the stages' inputs, and queue their jobs in order."""
        if not shutil.which("sbatch"):
            raise GapsumError(
                "sbatch is not on the PATH. Run this on a Slurm login node, or give --dry-run to see the script."
            )
        builder = self._script_builder(stages, jobs_folder)
        array_size = max_array_size() if any(stage.family for stage in stages) else 1
        jobs = add_cpus_and_memory(self._batch_jobs(stages, array_size), builder, SlurmSite())
        fetch_inputs(stages)

        job_ids: dict[str, str] = {}
        handles: dict[str, Handle] = {}
        cluster = ""
        try:
            for job in jobs:
                job_id, cluster = _queue_job(job, builder, dependency_of(job, jobs, job_ids))
                job_ids[job.name] = job_id
                script = builder.script_path(job)
                for stage_name, stage_id in job.stage_ids(job_id).items():
                    handles[stage_name] = {"job": stage_id, "cluster": cluster, "user": os.getuid(), "script": script}
        except BaseException:
            _withdraw_jobs(list(job_ids.values()), builder.folder, cluster)
            raise
        subject = "Slurm jobs" if len(job_ids) > 1 else "Slurm job"
        say(f"{subject} {', '.join(job_ids.values())}; scripts and logs are in {builder.folder}")
        _warn_if_over_a_limit(list(handles.values()))
        return handles

    def _batch_jobs(self, stages: Sequence[Stage], array_size: int) -> list[BatchJob]:
        stages = [self._with_gpus_from_sbatch(stage) for stage in stages]
        check_ranks(stages)
        return group_into_jobs(stages, array_size, self.at_once)

    def _with_gpus_from_sbatch(self, stage: Stage) -> Stage:
        """If --sbatch asks for GPUs, have the stage use those, up to the number that it asks for itself."""
        asked = stage.resources
        gpus = gpus_per_node(merge_options({}, self.settings._sbatch_options()), asked.nodes or 1)
        if not gpus or not stage.uses_gpus:
            return stage
        if asked.gpus:
            gpus = min(gpus, asked.gpus)
        return dataclasses.replace(stage, resources=dataclasses.replace(asked, gpus=gpus))

    def _script_builder(self, stages: Sequence[Stage], jobs_folder: str) -> ScriptBuilder:
        """Refuse what Slurm cannot run, and return a builder whose scripts go into a new folder `slurm-N`."""
        if "\\" in jobs_folder or "\n" in jobs_folder:
            raise GapsumError(f"Slurm cannot keep a log in {jobs_folder!r}. Choose a path without \\ or a line break.")
        for stage in stages:
            if stage.kind == "ray" and stage.resources.nodes != 1 and stage.settings.ray_address:
                raise GapsumError(f"{stage.name} gets its own Ray on its nodes. Leave out --ray-address or --nodes.")
        taken_names = storage.list_names(jobs_folder)
        number = next(number for number in itertools.count(1) if f"slurm-{number}" not in taken_names)
        return ScriptBuilder(
            settings=self.settings,
            folder=storage.join(jobs_folder, f"slurm-{number}"),
            run_name=os.path.basename(jobs_folder.removesuffix(f"/{JOBS_FOLDER}")),
            at_once=self.at_once,
            max_restarts=self.max_restarts,
        )

    @staticmethod
    def states(handles: Sequence[Handle]) -> list[State]:
        """Return each stage's state from Slurm's queue and from the job's own record."""
        if all(_recorded_state(handle) == "finished" for handle in handles):
            return ["finished"] * len(handles)
        try:
            jobs = _find_in_queue(handles)
        except GapsumError as error:
            _warn_once(f"Slurm does not answer, so these are the states that the jobs last wrote down: {error}")
            return [_recorded_state(handle) or "waiting" for handle in handles]
        return [_stage_state(handle, job) for handle, job in zip(handles, jobs, strict=True)]

    @staticmethod
    def cancel(handles: Sequence[Handle]) -> None:
        """Signal the running jobs, which then save and end themselves, and cancel the others at once.

        A plain scancel would leave only the site's KillWait for saving. It is used for a job that is cancelled twice.
        """
        try:
            to_kill: list[str] = []
            to_signal: list[str] = []
            for handle, job in zip(handles, _find_in_queue(handles), strict=True):
                if job is None or job.state in ENDED_STATES:
                    continue
                marker = _job_folder(handle) / CANCELLED_FILE
                is_first_request = not marker.exists()
                touch_marker(marker)
                # Without the marker, the job would take the signal for a time limit and requeue itself.
                can_stop_itself = job.state in RUNNING_STATES and _recorded_state(handle) == "running"
                if is_first_request and can_stop_itself and marker.exists():
                    to_signal.append(handle["job"])
                else:
                    to_kill.append(handle["job"])
            cluster = cluster_option(handles[0]["cluster"])
            if to_kill:  # The last goes first, or a stage that waits for any end of another would start.
                run_tool("scancel", "--quiet", *cluster, *reversed(to_kill))
            if to_signal:
                run_tool("scancel", "--quiet", "--batch", "--signal=USR1", *cluster, *to_signal)
        except JobFailedError as error:
            raise JobFailedError(f"Slurm could not cancel the work ({error}). Try again.") from error

    @staticmethod
    def withdraw(handles: Sequence[Handle]) -> None:
        """Cancel the jobs."""
        SlurmExecutor.cancel(handles)

    @staticmethod
    def log(handle: Handle) -> str:
        """Return the job's output."""
        return read_log(_log_path(handle))


def _queue_job(job: BatchJob, builder: ScriptBuilder, dependency: str) -> tuple[str, str]:
    """Write the job's script, hand it to sbatch, and return the job's id and its cluster."""
    script, path = builder.script(job, dependency), builder.script_path(job)
    storage.write_bytes(path, os.fsencode(script), private=has_credentials(script))
    # The script's options are repeated, since SBATCH_ variables in the user's shell would override them there.
    options = format_options({**builder.sbatch_options(job), **builder.queueing_options(job, dependency)})
    try:
        answer = run_tool("sbatch", "--parsable", *options, path).strip()
    except JobFailedError as error:
        raise GapsumError(f"Slurm did not take {job.stages[0].name}: {error}. Nothing is queued.") from error
    last_line = answer.rpartition("\n")[2]  # A site's filter may print other lines first.
    job_id, _, cluster = last_line.partition(";")
    if not job_id.isdecimal():
        raise JobFailedError(f"sbatch answered {answer!r}, and no job id. Look at squeue before trying again.")
    return job_id, cluster


def _withdraw_jobs(job_ids: Sequence[str], scripts_folder: str, cluster: str) -> None:
    """Cancel the jobs of a submission that broke off."""
    # An sbatch that timed out or was interrupted may have queued its job without giving its id.
    unreported_ids = set()
    with contextlib.suppress(GapsumError):
        for stage_id, job in read_queue(os.getuid(), cluster).items():
            if job.state not in ENDED_STATES and job.script.startswith(f"{scripts_folder}/"):
                unreported_ids.add(stage_id.partition("_")[0])
    to_cancel = [*unreported_ids.difference(job_ids), *reversed(job_ids)]
    if not to_cancel:
        return
    try:
        run_tool("scancel", "--quiet", *cluster_option(cluster), *to_cancel)
    except GapsumError as error:
        raise JobFailedError(f"The submission broke off ({error}). Run `scancel {' '.join(to_cancel)}`.") from error


def _warn_if_over_a_limit(handles: Sequence[Handle]) -> None:
    """Warn of the first job that asks for more than is allowed. Many sites accept such a job, and never start it."""
    with contextlib.suppress(GapsumError):
        for handle, job in zip(handles, _find_in_queue(handles), strict=True):
            if job and _OVER_A_LIMIT.fullmatch(job.reason):
                limit = "partition" if job.reason.startswith(("Partition", "MaxMem")) else "account or QOS"
                warn(
                    f"Job {handle['job']} asks for more than its {limit} allows ({job.reason}), and will not start. "
                    "Cancel it, and give lower --nodes, --cpus, --memory or --time."
                )
                return


def _find_in_queue(handles: Sequence[Handle]) -> list[QueuedJob | None]:
    """Return each handle's job in Slurm's queue, or None if Slurm has forgotten it."""
    users_and_clusters = {(handle["user"], handle["cluster"]) for handle in handles}
    queues = {(user, cluster): read_queue(user, cluster) for user, cluster in users_and_clusters}
    jobs = []
    for handle in handles:
        job = queues[handle["user"], handle["cluster"]].get(handle["job"])
        is_same_job = job is not None and job.script == handle["script"]  # Slurm reuses ids.
        jobs.append(job if is_same_job else None)
    return jobs


def _stage_state(handle: Handle, job: QueuedJob | None) -> State:
    """Return a stage's state: Slurm's while the job has not ended, and afterwards the job's own if it wrote one."""
    if job and job.state not in ENDED_STATES:
        return "running" if job.state in (*RUNNING_STATES, *ENDING_STATES) else "waiting"
    recorded = _recorded_state(handle)
    if recorded and recorded not in LIVE:
        return recorded
    if job:
        return ENDED_STATES[job.state]
    # The job could not write down its end: it was killed, its set-up failed, or it was taken from the queue.
    was_killed = recorded == "running" or (recorded is None and storage.exists(_log_path(handle)))
    was_cancelled = (_job_folder(handle) / CANCELLED_FILE).exists()
    return "failed" if was_killed and not was_cancelled else "cancelled"


def _job_folder(handle: Handle) -> Path:
    return Path(handle["script"]).with_name(handle["job"])


def _log_path(handle: Handle) -> str:
    return f"{_job_folder(handle)}.log"


def _recorded_state(handle: Handle) -> State | None:
    record = SlurmRecord.read(_job_folder(handle))
    return record.state if record else None


COMMAND = make_submit_command("slurm", SlurmSettings)
