"""Plots the quality of a sweep's models against what they cost to run and to train."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from finetune.display.score_table import METRIC_TITLES
from finetune.reports.plots import DARK_GREY, Plot, draw_baselines, model_colours
from finetune.reports.runs import with_recall_note
from finetune.reports.sweeps.costs import MeanCost, format_parameters, format_seconds
from finetune.reports.sweeps.results import ResultRow, SweepScores
from finetune.reports.sweeps.verdict.findings import METRIC
from gapsum.runtime.batching import group_by

_SIZE_MARKERS = "os^DvP*X"
_MAX_TICKS = 6
# The round lengths of time from a second to a day.
_TIME_TICKS = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 18_000, 36_000, 86_400)


@dataclass(frozen=True)
class _Point:
    """One model at one size."""

    row: ResultRow
    cost: MeanCost


@dataclass(frozen=True)
class _CostAxis:
    """The logarithmic x axis of one panel."""

    title: str
    label: str
    # Returns None or 0 for a cost that has no place on the axis.
    value_of: Callable[[MeanCost], float | None]
    format_tick: Callable[[float], str]
    # The ticks to choose from, if at least two of them fit.
    round_values: Sequence[float] = ()


def cost_plot(results: SweepScores, dataset: str) -> Plot | None:
    """Return the test score against each cost that the data set's runs have recorded, or None if there is none."""
    rows, _ = results.comparable_rows(dataset)
    points = [_Point(row, row.cost) for row in rows]
    # A time from an unknown device does not compare with the others.
    points = [point for point in points if point.cost.device] or points
    cost_axes = [axis for axis in _cost_axes(points) if any(axis.value_of(point.cost) for point in points)]
    if not cost_axes:
        return None
    title = f"{with_recall_note(dataset, rows[0].runs[0])}: quality against cost"
    if len(points) < len(rows):
        title += ", where the cost was recorded"
    draw = functools.partial(_draw, points, cost_axes, model_colours(rows), results.baselines[dataset])
    return Plot(title, draw, inches=(8.4, 5.0))


def _cost_axes(points: Sequence[_Point]) -> list[_CostAxis]:
    """Return the axes of the time to summarize and to train, or that of the parameters if the devices differ."""
    devices = {point.cost.device for point in points}
    if len(devices) > 1:
        title = "Size, since the times are from different devices"
        return [_CostAxis(title, "parameters", lambda cost: cost.parameters, format_parameters)]
    device = next(iter(devices), None)
    on_device = f" ({device})" if device else ""
    of_all_ranks = " × ranks" if any(point.cost.ranks > 1 for point in points) else ""
    return [
        _CostAxis(
            "To summarize: right is cheaper",
            f"documents per second{on_device}",
            lambda cost: cost.documents_per_second,
            "{:,g}".format,
        ),
        _CostAxis(
            "To train: left is cheaper",
            f"training time{of_all_ranks}{on_device}",
            lambda cost: (cost.training_seconds or 0) * cost.ranks,
            format_seconds,
            _TIME_TICKS,
        ),
    ]


def _draw(
    points: Sequence[_Point],
    cost_axes: Sequence[_CostAxis],
    colours: Mapping[str, str],
    baselines: Mapping[str, Any],
    figure: Figure,
) -> None:
    """Draw a colour for each model and a marker for each size. Only the legend names them, so no labels can overlap."""
    sizes = dict.fromkeys(point.row.labels_text for point in sorted(points, key=lambda point: point.row.size_order))
    markers = dict(zip(sizes, itertools.cycle(_SIZE_MARKERS)))
    curves = group_by(points, lambda point: point.row.cell.model)
    (panels,) = figure.subplots(1, len(cost_axes), squeeze=False, sharey=True)

    for model, curve in curves.items():
        parameters = curve[-1].cost.parameters
        name = f"{model} ({format_parameters(parameters)})" if parameters else model
        panels[0].plot([], [], color=colours[model], linewidth=5, gid=name)
    for axes, axis in zip(panels, cost_axes, strict=True):
        for model, curve in curves.items():
            _draw_curve(axes, curve, axis, colours[model], markers)
        draw_baselines(axes, baselines, METRIC)
        _label_axis(axes, axis, [value for point in points if (value := axis.value_of(point.cost))])
    for size, marker in markers.items():
        panels[-1].plot([], [], marker, color=DARK_GREY, gid=size)
    documents = points[0].row.runs[0].test_scores["count"]
    panels[0].set(ylabel=f"{METRIC_TITLES[METRIC]} on {documents:,} test documents")


def _draw_curve(axes: Axes, curve: Sequence[_Point], axis: _CostAxis, colour: str, markers: Mapping[str, str]) -> None:
    """Join one model's sizes with a line, and give each a bar of one standard deviation over the seeds."""
    placed = [(value, point.row) for point in curve if (value := axis.value_of(point.cost))]
    axes.plot([value for value, _ in placed], [row.mean(METRIC) for _, row in placed], color=colour, linewidth=1.2)
    for value, row in placed:
        score, deviation = row.mean(METRIC), row.standard_deviation(METRIC) or 0
        axes.vlines(value, score - deviation, score + deviation, color=colour, linewidth=3, alpha=0.3)
        axes.plot(value, score, markers[row.labels_text], color=colour, markersize=8, markeredgecolor="white", zorder=3)


def _label_axis(axes: Axes, axis: _CostAxis, values: Sequence[float]) -> None:
    """Give the axis room around the values, and a few ticks at round numbers."""
    low, high = min(values) / 1.6, max(values) * 1.6
    ticks = [tick for tick in axis.round_values if low <= tick <= high]
    if len(ticks) < 2:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
        digits = (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
        ticks = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
    ticks = ticks[:: math.ceil(len(ticks) / _MAX_TICKS)]
    axes.set(xscale="log", xlim=(low, high), title=axis.title, xlabel=axis.label)
    axes.set_xticks(ticks, map(axis.format_tick, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
