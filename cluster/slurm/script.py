"""From stages to batch jobs, and from each of those to its script."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.jobs.resources import bytes_of, seconds_of
from cluster.jobs.stage import Stage, ranks_on_each_node
from cluster.slurm.settings import Option, SlurmSettings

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


def _cpus_of_a_task(stage: Stage) -> int | None:
    return stage.resources.cpus and max(stage.resources.cpus // ranks_on_each_node(stage), 1)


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
    at_once: int
    max_restarts: int

    def path(self, batch: Batch) -> str:
        return f"{self.folder}/{batch.name}.sbatch"

    def options(self, batch: Batch) -> list[Option]:
        """The script's #SBATCH lines."""
        settings, stage = self.settings, batch.stages[0]
        asked = stage.resources
        margin = min(seconds_of(asked.time) // 4, _SECONDS_TO_SAVE) if asked.time else _SECONDS_TO_SAVE
        values = {
            "--job-name": f"gapsum-{batch.name.partition('-')[2]}",
            "--partition": (not asked.gpus and settings.cpu_partition) or settings.partition,
            "--account": settings.account,
            "--array": batch.is_array and f"0-{len(batch.stages) - 1}%{self.at_once}",
            "--nodes": asked.nodes,
            "--ntasks-per-node": ranks_on_each_node(stage),
            "--cpus-per-task": _cpus_of_a_task(stage),
            "--gres": asked.gpus and ":".join(filter(None, ["gpu", settings.gpu_type, str(asked.gpus)])),
            "--mem": asked.memory and f"{max(-(-bytes_of(asked.memory) >> 20), 1)}M",
            "--time": asked.time,
            "--signal": f"B:USR1@{margin}",
            "--open-mode": "append",
        }
        options: dict[str, str | None] = {name: str(value) for name, value in values.items() if value}
        options["--requeue"] = None
        for name, value in settings._extra_options():
            if name == "--gres" and value and "gpu" not in value and name in options:
                value = f"{options[name]},{value}"
            options[name] = value
        if "--no-requeue" in options:
            del options["--requeue"]
        return list(options.items())

    def queueing_options(self, batch: Batch, awaited: str) -> list[Option]:
        """What holds for one submission only, and so stays out of the script."""
        options: list[Option] = [
            ("--output", f"{self.folder.replace('%', '%%')}/{'%A_%a' if batch.is_array else '%j'}.log")
        ]
        if awaited := ",".join(filter(None, [dict(self.options(batch)).get("--dependency"), awaited])):
            options += [("--dependency", awaited), ("--kill-on-invalid-dep", "yes")]
        return options

    def text(self, batch: Batch, awaited: str) -> str:
        stage = batch.stages[0]
        job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if batch.is_array else "$SLURM_JOB_ID"
        srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL"]
        if cpus := _cpus_of_a_task(stage):
            srun.append(f"--cpus-per-task={cpus}")  # srun does not inherit it.
        restarts = 0 if stage.is_check else self.max_restarts  # The job knows only its command line.
        lines = [
            "#!/bin/bash",
            *(f"#SBATCH {_directive(*option)}" for option in self.options(batch)),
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
            f'  {" ".join(srun)} -- "${{command[@]}}" &',
            "while kill -0 $! 2>/dev/null; do wait $! || true; done  # A signal ends a wait early.",
            "wait $!",
        ]
        return "\n".join(lines) + "\n"


def _choice_of_command(batch: Batch) -> list[str]:
    commands = [f"command=(gapsum {shlex.join(stage.arguments)})" for stage in batch.stages]
    if not batch.is_array:
        return commands
    return ["case $SLURM_ARRAY_TASK_ID in", *(f"  {i}) {line} ;;" for i, line in enumerate(commands)), "esac"]


def as_words(options: Sequence[Option]) -> list[str]:
    return [name if value is None else f"{name}{'=' * name.startswith('--')}{value}" for name, value in options]


def _directive(name: str, value: str | None) -> str:
    """sbatch reads these lines by its own rules: a backslash escapes inside either quote, and $ is plain."""
    if value is not None and re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return as_words([(name, value)])[0]
