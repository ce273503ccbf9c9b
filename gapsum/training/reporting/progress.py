"""Reads how far a training run has come. This is the `progress` hook of every training command, and needs no torch."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from gapsum.commands.command import JobProgress, TrainingProgress
from gapsum.io import formats, storage
from gapsum.io.models.checkpoint import finished_steps
from gapsum.training.reporting.probe_scores import last_probe_line, probe_scores_in
from gapsum.training.run import LATEST_PART, RunFolder, fold_folder, read_metrics

# Only the end of the metrics is read, since a long run's file is large.
_METRICS_TAIL_BYTES = 200_000
# The last validation may lie further back, as in a run that logs every step.
_PROBE_TAIL_BYTES = 10_000_000
# The time of a step is the median of so many lines, so that one slow step does not change the time left.
_TIMED_LINES = 5


def is_run(folder: str) -> bool:
    """Return whether the folder holds a run. Models and exports have a `config.json` too."""
    return bool(formats.RUN.peek(storage.join(folder, "config.json")))


def run_progress(folder: str) -> JobProgress:
    """Return the progress of the run in `folder`. Its saved work is its checkpoints and its stored parts."""
    checkpoint_steps = finished_steps(storage.join(folder, "checkpoints"))
    latest_part_file = storage.join(folder, LATEST_PART)
    latest_part = storage.read_json(latest_part_file) if storage.exists(latest_part_file) else None
    saved_work = (checkpoint_steps, latest_part)
    if not is_run(folder):
        # A cross-validation writes its own config only after its folds have finished.
        return JobProgress(has_begun=is_run(fold_folder(folder, 1)), saved_work=saved_work)

    run = RunFolder(folder)
    return JobProgress(
        has_begun=True,
        finish_mark=run.starts if run.is_finished else None,
        saved_work=saved_work,
        has_diverged=run.has_diverged,
        training=_training_progress(run, checkpoint_steps) if run.settings else None,
    )


def _training_progress(run: RunFolder, checkpoint_steps: Sequence[int]) -> TrainingProgress:
    last_lines = read_metrics(run.metrics, _METRICS_TAIL_BYTES)
    training_lines = [line for line in last_lines if "loss" in line]
    last_line = training_lines[-1] if training_lines else {}
    own_lines = [line for line in training_lines if line["step"] > run.branch_step]  # Its origin had another speed.
    step_times = [line["seconds_per_step"] for line in own_lines[-_TIMED_LINES:]]
    return TrainingProgress(
        # A run that is stopped saves at any step, whether or not that step is logged.
        step=max([last_line.get("step", 0), *checkpoint_steps]),
        steps=run.settings["steps"],
        restarts=run.restarts,
        loss=last_line.get("loss"),
        tokens_per_second=last_line.get("tokens_per_second"),
        seconds_per_step=statistics.median(step_times) if step_times else None,
        mfu=last_line.get("share_of_peak"),
        probe_scores=_latest_probe_scores(run, last_lines),
    )


def _latest_probe_scores(run: RunFolder, last_lines: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return the scores of the last validation with a probe, unless the run has gone on without one."""
    if not run.settings.get("probe"):
        return {}
    line = last_probe_line(last_lines) or last_probe_line(read_metrics(run.metrics, _PROBE_TAIL_BYTES))
    return probe_scores_in(line)
