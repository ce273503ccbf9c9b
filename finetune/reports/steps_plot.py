"""Plots a sweep's ROUGE against the steps of pretraining, where its models come from several steps of one run."""

import functools
import itertools
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from finetune.display.score_table import METRIC_TITLES
from finetune.reports.plots import COLOURS, MARKERS, Plot, draw_baselines, draw_score_curve
from finetune.reports.runs import paper_metrics
from finetune.reports.sweeps.results import ResultRow, SweepScores
from finetune.reports.sweeps.sweep_folder import safe_file_name
from gapsum.model.checkpoints.copies import checkpoint_of_copy
from gapsum.model.checkpoints.source import run_and_step
from gapsum.runtime.batching import group_by
from gapsum.runtime.errors import GapsumError
from gapsum.training.run import RunFolder


def steps_plots_by_file(results: SweepScores) -> dict[str, Plot]:
    """Return the plots of all data sets by the paths of their files inside the sweep's folder, without `.png`."""
    plots = {}
    for dataset in results.rows_by_dataset:
        for number, plot in enumerate(steps_plots(results, dataset).values(), 1):
            suffix = f"-{number}" if number > 1 else ""
            plots[f"{safe_file_name(dataset)}/rouge-by-steps{suffix}"] = plot
    return plots


def steps_plots(results: SweepScores, dataset: str) -> dict[str, Plot]:
    """Return a plot for each run of which the data set has scores from at least two steps, by the run's path."""
    plots = {}
    for run, step_of_model in _steps_by_run(results.folder.models).items():
        rows = [row for row in results.rows_by_dataset[dataset] if row.runs and row.cell.model in step_of_model]
        if len({step_of_model[row.cell.model] for row in rows}) > 1:
            documents = rows[0].runs[0].test_scores["count"]
            title = f"{dataset}: ROUGE on {documents:,} test documents, by the steps of {posixpath.basename(run)}"
            plots[run] = Plot(title, functools.partial(_draw, rows, step_of_model, results.baselines[dataset]))
    return plots


def _steps_by_run(models: Mapping[str, str]) -> dict[str, dict[str, int]]:
    """Return, for each run whose checkpoints or snapshots are among the models, the step of each model's label."""
    steps_by_run: dict[str, dict[str, int]] = {}
    for label, source in models.items():
        if origin := run_and_step(checkpoint_of_copy(source) or source):
            run, step = origin
            steps_by_run.setdefault(run, {})[label] = step
    for label, source in models.items():  # The finished run itself may be among the models too.
        run = source.removesuffix("/model")
        if run in steps_by_run and (final_step := _step_of_result(run)) is not None:
            steps_by_run[run][label] = final_step
    return steps_by_run


def _step_of_result(path: str) -> int | None:
    """Return the step of a finished run's model, or None if the run does not tell."""
    try:
        run = RunFolder(path)
    except GapsumError:  # A report needs only the sweep's own folder.
        return None
    return run.best_step if run.is_finished and run.best_step is not None else run.finished_steps


def _draw(
    rows: Sequence[ResultRow], step_of_model: Mapping[str, int], baselines: Mapping[str, Any], figure: Figure
) -> None:
    """Draw a panel for each kind of ROUGE."""
    for axes, metric in zip(figure.subplots(1, 3), paper_metrics(rows[0].runs[0]), strict=True):
        _draw_curves(axes, rows, step_of_model, metric)
        draw_baselines(axes, baselines, metric)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(title=METRIC_TITLES[metric], xlabel="pretraining steps")
        _, top = axes.get_ylim()
        axes.set_ylim(0, top * 1.05)


def _draw_curves(axes: Axes, rows: Sequence[ResultRow], step_of_model: Mapping[str, int], metric: str) -> None:
    """Draw the mean score for each number of examples, inside a band of one standard deviation over the seeds."""
    curves = group_by(sorted(rows, key=lambda row: row.examples or 0), lambda row: row.size_label)
    for (size, curve), colour, marker in zip(curves.items(), itertools.cycle(COLOURS), itertools.cycle(MARKERS)):
        curve.sort(key=lambda row: step_of_model[row.cell.model])
        steps = [step_of_model[row.cell.model] for row in curve]
        draw_score_curve(axes, steps, curve, metric, f"{size} examples", colour, marker)
