"""Groups stages into batch jobs, and writes the sbatch script of each."""

import dataclasses
import itertools
import math
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cluster.jobs.resources import Resources, memory_in_bytes, time_in_seconds
from cluster.jobs.stage import Stage
from cluster.slurm.options import Options, format_option, format_options, merge_options
from cluster.slurm.settings import SlurmSettings

# Slurm warns a job so long before its time limit, so that it can save. A short job gets a quarter of its time.
_WARNING_SECONDS = 300


@dataclass(frozen=True)
class BatchJob:
    """Holds what one call of sbatch queues: a single stage, or a job array of stages with the same resources."""

    # The job's number in the submission, a hyphen, and a label.
    name: str
    stages: Sequence[Stage]
    # The name of a job that must end first. This keeps a family that needs several arrays within --at-once.
    queued_behind: str | None = None

    @property
    def is_array(self) -> bool:
        """Return whether the job is a job array."""
        return len(self.stages) > 1

    def stage_ids(self, job_id: str) -> dict[str, str]:
        """Return Slurm's id for each stage by its name, given the id that sbatch gave this job."""
        if not self.is_array:
            return {self.stages[0].name: job_id}
        return {stage.name: f"{job_id}_{index}" for index, stage in enumerate(self.stages)}

    def with_resources(self, resources: Resources) -> Self:
        """Return a copy in which every stage asks for `resources`."""
        stages = [dataclasses.replace(stage, resources=resources) for stage in self.stages]
        return dataclasses.replace(self, stages=stages)


def group_into_jobs(stages: Sequence[Stage], max_array_size: int, at_once: int) -> list[BatchJob]:
    """Return a job for each stage, except that neighbouring stages of one family share job arrays."""
    jobs: list[BatchJob] = []
    concurrent_arrays = max(at_once // max_array_size, 1)
    for _, group in itertools.groupby(stages, _array_key):
        family = list(group)
        for array_number, first in enumerate(range(0, len(family), max_array_size)):
            members = family[first : first + max_array_size]
            queued_behind = jobs[-concurrent_arrays].name if array_number >= concurrent_arrays else None
            jobs.append(BatchJob(f"{len(jobs) + 1}-{_label(members)}", members, queued_behind))
    return jobs


def _array_key(stage: Stage) -> object:
    """Return a value that is equal for stages that may share a job array."""
    if not stage.family:
        return stage.name
    return stage.family, stage.after, stage.despite_failures, stage.resources, stage.kind, stage.ranks_per_node


def _label(members: Sequence[Stage]) -> str:
    """Return the name of an array's family or of a single stage, made safe for a file name."""
    first = members[0]
    name = first.family if first.family and len(members) > 1 else first.name
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[:80]


def dependency_of(job: BatchJob, jobs: Sequence[BatchJob], job_ids: Mapping[str, str]) -> str:
    """Return the job's --dependency, which is empty if it waits for nothing. `job_ids` has the earlier jobs by name."""
    stage = job.stages[0]
    awaited_names = set(stage.after)
    awaited_ids = []
    for earlier in jobs:
        if earlier.name not in job_ids:
            continue
        stage_ids = earlier.stage_ids(job_ids[earlier.name])
        if awaited_names.issuperset(stage_ids):  # An array that is awaited whole is named only once.
            awaited_ids.append(job_ids[earlier.name])
        else:
            awaited_ids += [stage_id for name, stage_id in stage_ids.items() if name in awaited_names]

    conditions = []
    if awaited_ids:
        condition = "afterany" if stage.despite_failures else "afterok"
        conditions.append(":".join([condition, *awaited_ids]))
    if job.queued_behind:
        conditions.append(f"afterany:{job_ids[job.queued_behind]}")
    return ",".join(conditions)


@dataclass(frozen=True)
class ScriptBuilder:
    """Makes the scripts and the sbatch options of one submission's jobs."""

    settings: SlurmSettings
    # The folder for this submission's scripts, logs and records.
    folder: str
    # The last part of the path of the command's own folder.
    run_name: str
    at_once: int
    max_restarts: int

    def script_path(self, job: BatchJob) -> str:
        """Return where the job's script is stored."""
        return f"{self.folder}/{job.name}.sbatch"

    def sbatch_options(self, job: BatchJob) -> Options:
        """Return the options in the script's #SBATCH lines: gapsum's own, merged with those of --sbatch."""
        settings, stage = self.settings, job.stages[0]
        asked = stage.resources
        options: dict[str, str | None] = {"--job-name": self._job_name(job)}
        if settings.cpu_partition and not asked.gpus:
            options["--partition"] = settings.cpu_partition
        elif settings.partition:
            options["--partition"] = settings.partition
        if settings.account:
            options["--account"] = settings.account
        if job.is_array:
            options["--array"] = f"0-{len(job.stages) - 1}%{self.at_once}"

        options["--nodes"] = str(asked.nodes or 1)
        options["--ntasks-per-node"] = str(stage.ranks_per_node)
        if asked.cpus:
            options["--cpus-per-task"] = str(max(asked.cpus // stage.ranks_per_node, 1))
        if asked.gpus:
            options["--gres"] = f"gpu:{settings.gpu_type}:{asked.gpus}" if settings.gpu_type else f"gpu:{asked.gpus}"
        if asked.memory:
            mebibytes = math.ceil(memory_in_bytes(asked.memory) / 2**20)
            options["--mem"] = f"{max(mebibytes, 1)}M"

        warning_seconds = _WARNING_SECONDS
        if asked.time:
            options["--time"] = asked.time
            warning_seconds = min(time_in_seconds(asked.time) // 4, _WARNING_SECONDS)
        options |= {"--signal": f"B:USR1@{warning_seconds}", "--open-mode": "append", "--requeue": None}
        return merge_options(options, settings._sbatch_options())

    def _job_name(self, job: BatchJob) -> str:
        """Return the job's name in Slurm. The run comes first, since squeue shows only a name's beginning."""
        run_name = re.sub(r"[^\w.-]+", "-", self.run_name[:80])
        label = job.name.partition("-")[2]
        starts_with_label = run_name.partition("-")[0] == label
        return run_name if starts_with_label else f"{run_name}-{label}"

    def queueing_options(self, job: BatchJob, dependency: str) -> Options:
        """Return the options that hold for this one submission, and so stay out of the script."""
        log_name = "%A_%a.log" if job.is_array else "%j.log"
        options = {"--output": f"{self.folder.replace('%', '%%')}/{log_name}"}
        user_dependency = self.sbatch_options(job).get("--dependency")
        if conditions := [condition for condition in (user_dependency, dependency) if condition]:
            options |= {"--dependency": ",".join(conditions), "--kill-on-invalid-dep": "yes"}
        return options

    def script(self, job: BatchJob, dependency: str) -> str:
        """Return the text of the job's script, which hands the command to `cluster.slurm.job`."""
        job_id = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if job.is_array else "$SLURM_JOB_ID"
        # The job sees only its command line, and so cannot tell that it is a sweep's last stage.
        restarts = 0 if job.stages[0].is_check else self.max_restarts
        lines = [
            "#!/bin/bash",
            *(_sbatch_line(name, value) for name, value in self.sbatch_options(job).items()),
            f"# gapsum queues it with: sbatch {shlex.join(format_options(self.queueing_options(job, dependency)))}",
            "set -e",
            "",
            "# Signals are noted in a file, so that none is lost while Python starts.",
            f'job_notes={shlex.quote(self.folder)}/"{job_id}/${{SLURM_RESTART_COUNT:-0}}"',
            "trap 'touch \"$job_notes/signal\"' USR1 TERM",
            'mkdir -p "$job_notes"',
            "",
            *self.settings.setup,
            f"cd {shlex.quote(os.getcwd())}",
            *_command_lines(job),
            "",
            "# Runs the command as srun's tasks. After a signal or a failure, it requeues this job.",
            f'{shlex.quote(sys.executable)} -P -m cluster.slurm.job --notes="$job_notes" --max-restarts={restarts} \\',
            f'  {shlex.join(self._launch_arguments(job))} -- "${{command[@]}}" &',
            "while kill -0 $! 2>/dev/null; do wait $! || true; done  # A signal ends a wait early.",
            "wait $!",
        ]
        return "\n".join(lines) + "\n"

    def _launch_arguments(self, job: BatchJob) -> list[str]:
        """Return the arguments that tell `cluster.slurm.job` how to start the tasks."""
        arguments = []
        if self.settings.wrapper:
            arguments.append(f"--wrapper={self.settings.wrapper}")
        if self.settings.python:
            arguments.append(f"--python={self.settings.python}")
        srun_options = {"--kill-on-bad-exit": "1", "--export": "ALL"}
        if cpus := self.sbatch_options(job).get("--cpus-per-task"):
            srun_options["--cpus-per-task"] = cpus  # srun does not inherit this from sbatch.
        return [*arguments, "srun", *format_options(merge_options(srun_options, self.settings._srun_options()))]


def _command_lines(job: BatchJob) -> list[str]:
    """Return the lines of bash that set `command`. In an array, they choose it by the task's index."""
    assignments = [f"command=(gapsum {shlex.join(stage.arguments)})" for stage in job.stages]
    if not job.is_array:
        return assignments
    cases = [f"  {index}) {assignment} ;;" for index, assignment in enumerate(assignments)]
    return ["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"]


def _sbatch_line(name: str, value: str | None) -> str:
    """Return an #SBATCH line, quoted by sbatch's own rules: a backslash escapes inside either quote, and $ is plain."""
    if value is not None and re.search(r"""[\s"'\\#]""", value):
        escaped = re.sub(r'(["\\])', r"\\\1", value)
        value = f'"{escaped}"'
    return f"#SBATCH {format_option(name, value)}"
