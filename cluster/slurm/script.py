"""From stages to batch jobs, and from each of those to its script."""

import dataclasses
import itertools
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cluster.jobs.resources import Resources, bytes_of, seconds_of
from cluster.jobs.stage import Stage, ranks_on_each_node
from cluster.slurm.options import Options, as_words, gpus_on_each_node, overridden
from cluster.slurm.settings import SlurmSettings

_SECONDS_TO_SAVE = 300


@dataclass(frozen=True)
class Batch:
    """One call of sbatch: a stage, or an array of stages."""

    name: str
    stages: Sequence[Stage]
    # The batch that must end first, which keeps a family in several batches to its cap.
    behind: str | None = None

    @property
    def is_array(self) -> bool:
        return len(self.stages) > 1

    def job_ids(self, batch_id: str) -> dict[str, str]:
        """By stage."""
        return {stage.name: f"{batch_id}_{i}" if self.is_array else batch_id for i, stage in enumerate(self.stages)}

    def asking(self, resources: Resources) -> Self:
        return dataclasses.replace(self, stages=[dataclasses.replace(it, resources=resources) for it in self.stages])


def batches_of(stages: Sequence[Stage], largest_array: int, at_once: int) -> list[Batch]:
    def likeness(stage: Stage) -> object:
        shape = (stage.resources, stage.kind, ranks_on_each_node(stage))
        return (stage.family, stage.after, stage.despite_failures, shape) if stage.family else stage.name

    batches: list[Batch] = []
    side_by_side = max(at_once // largest_array, 1)
    for _, neighbours in itertools.groupby(stages, likeness):
        family = list(neighbours)
        for number, start in enumerate(range(0, len(family), largest_array)):
            part = family[start : start + largest_array]
            label = re.sub(r"[^\w.-]+", "-", (len(part) > 1 and part[0].family) or part[0].name, flags=re.ASCII)
            behind = batches[-side_by_side].name if number >= side_by_side else None
            batches.append(Batch(f"{len(batches) + 1}-{label[:80]}", part, behind))
    return batches


def with_given_gpus(stage: Stage, settings: SlurmSettings) -> Stage:
    """Where --sbatch asks for the GPUs, a stage uses those, up to the number that it asks for itself."""
    asked = stage.resources
    given = gpus_on_each_node(overridden({}, settings._sbatch_options()), asked.nodes or 1)
    if not given or not stage.uses_gpus:
        return stage
    return dataclasses.replace(stage, resources=dataclasses.replace(asked, gpus=min(given, asked.gpus or given)))


def dependency(batch: Batch, batches: Sequence[Batch], ids: Mapping[str, str]) -> str:
    """`ids` are those of the earlier batches. An array that is awaited whole is named once."""
    first = batch.stages[0]
    after = set(first.after)
    awaited = []
    for earlier in batches:
        if earlier.name in ids:
            jobs = [job for name, job in earlier.job_ids(ids[earlier.name]).items() if name in after]
            awaited += [ids[earlier.name]] if len(jobs) == len(earlier.stages) else jobs
    conditions = [":".join(["afterany" if first.despite_failures else "afterok", *awaited])] if awaited else []
    return ",".join(conditions + ([f"afterany:{ids[batch.behind]}"] if batch.behind else []))


@dataclass(frozen=True)
class Scripts:
    settings: SlurmSettings
    # For this submission's scripts, logs and records.
    folder: str
    # The last part of the run's path.
    run: str
    at_once: int
    max_restarts: int

    def path(self, batch: Batch) -> str:
        return f"{self.folder}/{batch.name}.sbatch"

    def options(self, batch: Batch) -> Options:
        """The script's #SBATCH lines."""
        settings, stage = self.settings, batch.stages[0]
        asked = stage.resources
        margin = min(seconds_of(asked.time) // 4, _SECONDS_TO_SAVE) if asked.time else _SECONDS_TO_SAVE
        values = {
            "--job-name": self._job_name(batch),
            "--partition": (not asked.gpus and settings.cpu_partition) or settings.partition,
            "--account": settings.account,
            "--array": batch.is_array and f"0-{len(batch.stages) - 1}%{self.at_once}",
            "--nodes": asked.nodes,
            "--ntasks-per-node": ranks_on_each_node(stage),
            "--cpus-per-task": asked.cpus and max(asked.cpus // ranks_on_each_node(stage), 1),
            "--gres": asked.gpus and ":".join(filter(None, ["gpu", settings.gpu_type, str(asked.gpus)])),
            "--mem": asked.memory and f"{max(-(-bytes_of(asked.memory) >> 20), 1)}M",
            "--time": asked.time,
            "--signal": f"B:USR1@{margin}",
            "--open-mode": "append",
        }
        options: dict[str, str | None] = {name: str(value) for name, value in values.items() if value}
        return overridden(options | {"--requeue": None}, settings._sbatch_options())

    def _job_name(self, batch: Batch) -> str:
        """The run comes first, since squeue shows only a name's beginning."""
        run, label = re.sub(r"[^\w.-]+", "-", self.run[:80]), batch.name.partition("-")[2]
        return run if run.partition("-")[0] == label else f"{run}-{label}"

    def queueing_options(self, batch: Batch, awaited: str) -> Options:
        """What holds for one submission only, and so stays out of the script."""
        options = {"--output": f"{self.folder.replace('%', '%%')}/{'%A_%a' if batch.is_array else '%j'}.log"}
        if awaited := ",".join(filter(None, [self.options(batch).get("--dependency"), awaited])):
            options |= {"--dependency": awaited, "--kill-on-invalid-dep": "yes"}
        return options

    def _srun(self, batch: Batch) -> list[str]:
        options = {"--kill-on-bad-exit": "1", "--export": "ALL"}
        if cpus := self.options(batch).get("--cpus-per-task"):
            options["--cpus-per-task"] = cpus  # srun does not inherit it.
        return ["srun", *as_words(overridden(options, self.settings._srun_options()))]

    def text(self, batch: Batch, awaited: str) -> str:
        stage = batch.stages[0]
        job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if batch.is_array else "$SLURM_JOB_ID"
        restarts = 0 if stage.is_check else self.max_restarts  # The job knows only its command line.
        task = {"--wrapper": self.settings.wrapper, "--python": self.settings.python}
        launch = [*as_words({name: value for name, value in task.items() if value}), *self._srun(batch)]
        lines = [
            "#!/bin/bash",
            *(f"#SBATCH {_directive(*option)}" for option in self.options(batch).items()),
            f"# gapsum queues it with: sbatch {shlex.join(as_words(self.queueing_options(batch, awaited)))}",
            "set -e",
            "",
            "# Signals are noted in a file, so that none is lost while Python starts.",
            f'job_notes={shlex.quote(self.folder)}/"{job}/${{SLURM_RESTART_COUNT:-0}}"',
            "trap 'touch \"$job_notes/signal\"' USR1 TERM",
            'mkdir -p "$job_notes"',
            "",
            *self.settings.setup,
            f"cd {shlex.quote(os.getcwd())}",
            *_choice_of_command(batch),
            "",
            "# Runs the command as srun's tasks. After a signal or a failure, it requeues this job.",
            f'{shlex.quote(sys.executable)} -P -m cluster.slurm.job --notes="$job_notes" --max-restarts={restarts} \\',
            f'  {shlex.join(launch)} -- "${{command[@]}}" &',
            "while kill -0 $! 2>/dev/null; do wait $! || true; done  # A signal ends a wait early.",
            "wait $!",
        ]
        return "\n".join(lines) + "\n"


def _choice_of_command(batch: Batch) -> list[str]:
    commands = [f"command=(gapsum {shlex.join(stage.arguments)})" for stage in batch.stages]
    if not batch.is_array:
        return commands
    return ["case $SLURM_ARRAY_TASK_ID in", *(f"  {i}) {line} ;;" for i, line in enumerate(commands)), "esac"]


def _directive(name: str, value: str | None) -> str:
    """sbatch reads these lines by its own rules: a backslash escapes inside either quote, and $ is plain."""
    if value is not None and re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return as_words({name: value})[0]
