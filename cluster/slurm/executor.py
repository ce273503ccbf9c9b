"""`gapsum submit slurm`: stages as batch jobs and job arrays."""

import contextlib
import functools
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from cluster.jobs.executor import LIVE, Executor, Handle, State, read_log
from cluster.jobs.stage import Stage, check_ranks, fetch_inputs
from cluster.jobs.submit import command_for
from cluster.slurm.needs import with_needs
from cluster.slurm.options import as_words
from cluster.slurm.record import CANCELLED, Record, note
from cluster.slurm.script import Batch, Scripts, batches_of, dependency, with_given_gpus
from cluster.slurm.settings import SlurmSettings
from cluster.slurm.site import Site
from cluster.slurm.states import AWAKE, ENDING, ENDS
from cluster.slurm.tools import USUAL_ARRAY_SIZE, Queued, call, largest_array, on_cluster, queue
from gapsum.io import storage
from gapsum.io.folder import JOBS_FOLDER
from gapsum.runtime.credentials import has_credentials
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import say, warn

_BEYOND_A_LIMIT = re.compile(r"Partition(NodeLimit|TimeLimit|Config)|MaxMemPerLimit|(QOS|Assoc)Max\w+Per(Job|Node)\w*")


class Slurm(Executor[SlurmSettings]):
    """A handle has the `job` id, the `cluster` and `user` to ask about, and the path of the `script`."""

    Settings = SlurmSettings

    def describe(self, stages: Sequence[Stage], workplace: str) -> str:
        scripts = self._scripts(stages, workplace)
        batches = with_needs(self._batches(stages, USUAL_ARRAY_SIZE), scripts, None)
        ids = {batch.name: f"<{batch.name}>" for batch in batches}
        texts = [scripts.text(batch, dependency(batch, batches, ids)) for batch in batches]
        if len(batches) > 1:
            texts = [f"# ==> {batch.name}.sbatch <==\n{text}" for batch, text in zip(batches, texts, strict=True)]
        return "\n".join(texts).rstrip()

    def submit(self, stages: Sequence[Stage], workplace: str) -> dict[str, Handle]:
        if not shutil.which("sbatch"):
            raise GapsumError(
                "sbatch is not on the PATH. Run this on a Slurm login node, or see the script: --dry-run."
            )
        scripts = self._scripts(stages, workplace)
        array_size = largest_array() if any(stage.family for stage in stages) else 1
        batches = with_needs(self._batches(stages, array_size), scripts, Site())
        fetch_inputs(stages)
        ids: dict[str, str] = {}
        handles: dict[str, Handle] = {}
        cluster = ""
        try:
            for batch in batches:
                ids[batch.name], cluster = _queued(batch, scripts, dependency(batch, batches, ids))
                shared = {"cluster": cluster, "user": os.getuid(), "script": scripts.path(batch)}
                handles |= {name: {"job": job} | shared for name, job in batch.job_ids(ids[batch.name]).items()}
        except BaseException:
            _withdraw(list(ids.values()), scripts.folder, cluster)
            raise
        say(f"Slurm job{'s' * (len(ids) > 1)} {', '.join(ids.values())}; scripts and logs are in {scripts.folder}")
        _warn_if_stuck(list(handles.values()))
        return handles

    def _batches(self, stages: Sequence[Stage], array_size: int) -> list[Batch]:
        stages = [with_given_gpus(stage, self.settings) for stage in stages]
        check_ranks(stages)
        return batches_of(stages, array_size, self.at_once)

    def _scripts(self, stages: Sequence[Stage], workplace: str) -> Scripts:
        if "\\" in workplace or "\n" in workplace:
            raise GapsumError(f"Slurm cannot keep a log in {workplace!r}. Choose a path without \\ or a line break.")
        for stage in stages:
            if stage.kind == "ray" and stage.resources.nodes != 1 and stage.parsed[1].ray_address:
                raise GapsumError(f"{stage.name} gets its own Ray on its nodes. Leave out --ray-address or --nodes.")
        taken = storage.list_names(workplace)
        name = next(name for number in itertools.count(1) if (name := f"slurm-{number}") not in taken)
        run = os.path.basename(workplace.removesuffix(f"/{JOBS_FOLDER}"))
        return Scripts(self.settings, storage.join(workplace, name), run, self.at_once, self.max_restarts)

    @staticmethod
    def states(handles: Sequence[Handle]) -> list[State]:
        if all(_recorded(handle) == "finished" for handle in handles):
            return ["finished"] * len(handles)
        try:
            jobs = _in_queue(handles)
        except GapsumError as error:
            _warn_once(f"Slurm cannot be asked, so the jobs' own last records stand in: {error}")
            return [_recorded(handle) or "waiting" for handle in handles]
        return [_state(handle, job) for handle, job in zip(handles, jobs, strict=True)]

    @staticmethod
    def cancel(handles: Sequence[Handle]) -> None:
        """scancel would leave only the site's KillWait for saving, so at the first asking a job ends itself."""
        try:
            at_once: list[str] = []
            asked: list[str] = []
            for handle, job in zip(handles, _in_queue(handles), strict=True):
                if job and job.state not in ENDS:
                    marker = _job_folder(handle) / CANCELLED
                    first_asking = not marker.exists()
                    note(marker)
                    listens = job.state in AWAKE and _recorded(handle) == "running" and marker.exists()
                    (asked if listens and first_asking else at_once).append(handle["job"])
            cluster = on_cluster(handles[0]["cluster"])
            if at_once:  # Last first, or a stage that waits for any end of another would start.
                call("scancel", "--quiet", *cluster, *reversed(at_once))
            if asked:
                call("scancel", "--quiet", "--batch", "--signal=USR1", *cluster, *asked)
        except JobFailedError as error:
            raise JobFailedError(f"Slurm could not cancel the work ({error}). Try again.") from error

    @staticmethod
    def log(handle: Handle) -> str:
        return read_log(_log_path(handle))


def _queued(batch: Batch, scripts: Scripts, awaited: str) -> tuple[str, str]:
    """The job's id and cluster."""
    script = scripts.text(batch, awaited)
    storage.write_bytes(scripts.path(batch), os.fsencode(script), private=has_credentials(script))
    # The script's options are repeated, since SBATCH_ variables in the user's shell would override them there.
    options = as_words({**scripts.options(batch), **scripts.queueing_options(batch, awaited)})
    try:
        answer = call("sbatch", "--parsable", *options, scripts.path(batch))
    except JobFailedError as error:
        raise GapsumError(f"Slurm did not take {batch.stages[0].name}: {error}. Nothing is queued.") from error
    job, _, cluster = answer.strip().rpartition("\n")[2].partition(";")  # A site's filter may print lines first.
    if not job.isdecimal():
        raise JobFailedError(f"sbatch answered {answer.strip()!r}, and no job id. Look at squeue before trying again.")
    return job, cluster


def _withdraw(ids: Sequence[str], folder: str, cluster: str) -> None:
    unanswered = set()
    with contextlib.suppress(GapsumError):  # An sbatch that timed out or was interrupted may have queued its job.
        jobs = queue(os.getuid(), cluster).items()
        ours = (name for name, job in jobs if job.state not in ENDS and job.script.startswith(f"{folder}/"))
        unanswered = {name.partition("_")[0] for name in ours} - {*ids}
    if left := [*unanswered, *reversed(ids)]:
        try:
            call("scancel", "--quiet", *on_cluster(cluster), *left)
        except GapsumError as error:
            raise JobFailedError(f"The submission broke off ({error}). Run `scancel {' '.join(left)}`.") from error


def _warn_if_stuck(handles: Sequence[Handle]) -> None:
    """Many sites accept such a job, and let it wait for ever."""
    with contextlib.suppress(GapsumError):
        for handle, job in zip(handles, _in_queue(handles), strict=True):
            if job and _BEYOND_A_LIMIT.fullmatch(job.reason):
                limit = "partition" if job.reason.startswith(("Partition", "MaxMem")) else "account or QOS"
                warn(
                    f"Job {handle['job']} asks for more than its {limit} allows ({job.reason}), and will not start. "
                    "Cancel it, and give lower --nodes, --cpus, --memory or --time."
                )
                return


def _in_queue(handles: Sequence[Handle]) -> list[Queued | None]:
    """Slurm reuses ids, so the script must match as well."""
    queues = {asked: queue(*asked) for asked in {(handle["user"], handle["cluster"]) for handle in handles}}
    jobs = [queues[handle["user"], handle["cluster"]].get(handle["job"]) for handle in handles]
    return [job if job and job.script == handle["script"] else None for handle, job in zip(handles, jobs, strict=True)]


def _state(handle: Handle, job: Queued | None) -> State:
    if job and job.state not in ENDS:
        return "running" if job.state in (*AWAKE, *ENDING) else "waiting"
    recorded = _recorded(handle)
    if recorded and recorded not in LIVE:
        return recorded
    if job:
        return ENDS[job.state]
    # It could not write down its end: it was killed, its set-up failed, or it was taken from the queue.
    killed = recorded == "running" or (recorded is None and storage.exists(_log_path(handle)))
    return "failed" if killed and not (_job_folder(handle) / CANCELLED).exists() else "cancelled"


def _job_folder(handle: Handle) -> Path:
    return Path(handle["script"]).with_name(handle["job"])


def _log_path(handle: Handle) -> str:
    return f"{_job_folder(handle)}.log"


def _recorded(handle: Handle) -> State | None:
    record = Record.read(_job_folder(handle))
    return record.state if record else None


_warn_once = functools.cache(warn)

COMMAND = command_for("slurm", SlurmSettings)
