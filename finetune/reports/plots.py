"""Plots, as SVG for the report and as PNG for a README."""

import functools
import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from finetune.reports.comparison import Bar, bars_of
from finetune.reports.published import published_few_shot, published_on_all
from finetune.reports.results import ResultRow, Results
from finetune.reports.run import SCORES, Run
from finetune.reports.sweep_folder import file_name
from gapsum.runtime.batching import grouped

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#f0e442", "#555555")
_MARKERS = "osD^v"
_MOST_POINTS, _SENTENCES_SHOWN = 600, 20
_STYLE = {
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "svg.fonttype": "none",  # The browser has fonts for more scripts than matplotlib.
    "svg.hashsalt": "gapsum",  # The same results give the same file.
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e9ee",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Plot:
    title: str
    draw: Callable[[Figure], None]

    def as_bytes(self, kind: Literal["svg", "png"]) -> bytes:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure = Figure(figsize=(10.5, 3.7), layout="constrained")
            figure.suptitle(_printable(self.title), fontweight="bold")
            self.draw(figure)
            _add_legend(figure)
            file = io.BytesIO()
            figure.savefig(file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
        return file.getvalue()


def _printable(text: str) -> str:
    """SVG cannot hold control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def _add_legend(figure: Figure) -> None:
    # A line's gid is its name, since matplotlib hides a label that starts with an underscore.
    drawn = [artist for axes in figure.axes for artist in (*axes.lines, *axes.patches)]
    named = {gid: artist for artist in drawn if (gid := artist.get_gid())}
    for artist in drawn:
        artist.set_gid(None)
    if named:
        columns = max(1, min(len(named), 130 // (max(map(len, named)) + 6)))
        figure.legend(named.values(), map(_printable, named), loc="outside lower center", ncols=columns)


def sweep_plots(results: Results) -> dict[str, Plot]:
    """By a name for the file, inside the sweep's folder."""
    plots = {"comparison": bar_plot(bars) if (bars := bars_of([results])) else None}
    for dataset, rows in results.datasets.items():
        plots[f"{file_name(dataset)}/rouge"] = rouge_plot(dataset, rows, results.others[dataset])
        for model, plot in losses_by_model(rows).items():
            plots[f"{file_name(dataset)}/{file_name(model)}/loss"] = plot
    return {name: plot for name, plot in plots.items() if plot}


def rouge_plot(dataset: str, rows: Sequence[ResultRow], others: Mapping[str, Any]) -> Plot | None:
    """ROUGE against the number of examples, for the rows of one data set."""
    if not (rows := [row for row in rows if row.runs]):
        return None
    title = f"{dataset}: ROUGE on {rows[0].runs[0].scores['count']:,} test documents"
    return Plot(title, functools.partial(_draw_rouge, rows, others))


def _draw_rouge(rows: Sequence[ResultRow], others: Mapping[str, Any], figure: Figure) -> None:
    known = rows[0].runs[0].known
    few_shot, on_all = published_few_shot(known), published_on_all(known)
    sizes = sorted({row.examples or 0 for row in rows})
    # The scale is logarithmic, with zero one decade left of the smallest size.
    zero = math.log10(min((size for size in (*sizes, *few_shot) if size), default=10)) - 1

    def place(size: int | None) -> float:
        return math.log10(size) if size else zero

    scores = ("rouge1", "rouge2", known.third_score if known else "rougeL")
    for index, (axes, score) in enumerate(zip(figure.subplots(1, 3), scores, strict=True)):
        models = grouped(rows, lambda row: row.cell.model).items()
        for (model, curve), colour, marker in zip(models, itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)):
            curve.sort(key=lambda row: row.examples or 0)
            x = [place(row.examples) for row in curve]
            mean = np.array([row.mean(score) for row in curve])
            spread = np.array([row.spread(score) or 0 for row in curve])
            axes.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
            axes.vlines(x, mean - spread, mean + spread, color=colour, linewidth=1)
            axes.plot(x, mean, color=colour, marker=marker, markersize=4.5, gid=model)
        for (name, other), colour in zip(others.items(), itertools.cycle(("#444444", *_COLOURS[-3::-1]))):
            axes.axhline(other[score], color=colour, linestyle="--", linewidth=1.2, gid=name)
        if on_all:
            system, values = next(iter(on_all.items()))
            axes.axhline(values[index], color="#888888", linestyle=":", gid=f"published: {system}, all examples")
        for size, published in few_shot.items():
            if (value := published[index]) is not None:
                axes.plot(place(size), value, "*", color="#888888", markersize=10, gid="published: few examples")
        ticks = _spaced(sorted({*sizes, *few_shot}), place)
        axes.set_xticks([place(size) for size in ticks], [f"{size:,}" for size in ticks])
        axes.set(title=SCORES[score], xlabel="training examples")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)


def _spaced(sizes: Sequence[int], place: Callable[[int], float]) -> list[int]:
    """The sizes whose labels have room."""
    room = (place(sizes[-1]) - place(sizes[0])) / 6.5
    kept = [sizes[0]]
    for size in sizes[1:]:
        if place(size) - place(kept[-1]) >= room:
            kept.append(size)
    return kept


def loss_plot(title: str, groups: Mapping[str, Sequence[Run]]) -> Plot | None:
    """Training and validation curves, with one colour for each group of runs."""
    measures = {
        "loss": "Training loss",
        "validation_loss": "Validation loss",
        "validation_rouge2": "Validation ROUGE-2",
    }
    logged = {key for runs in groups.values() for run in runs for line in run.metrics for key in line}
    shown = [key for key in measures if key in logged]

    def draw(figure: Figure) -> None:
        for axes, key in zip(figure.subplots(1, len(shown), squeeze=False, sharex=True)[0], shown, strict=True):
            for (name, runs), colour in zip(groups.items(), itertools.cycle(_COLOURS)):
                for run in runs:
                    _draw_curve(axes, run, key, color=colour, gid=name)
            axes.set(title=measures[key], xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.xaxis.set_major_formatter("{x:,.0f}")

    return Plot(title, draw) if shown else None


def losses_by_model(rows: Sequence[ResultRow]) -> dict[str, Plot | None]:
    """For the rows of one data set, with one colour for each number of examples."""
    plots = {}
    for model, curve in grouped(rows, lambda row: row.cell.model).items():
        groups = {f"{row.size} examples": [o.run for o in row.outcomes] for row in curve if row.cell.examples != 0}
        plots[model] = loss_plot(f"{rows[0].cell.dataset} from {model}", groups)
    return plots


def losses_by_command(runs: Mapping[str, Run]) -> Iterator[Plot | None]:
    """For each command that made several of the runs."""
    for command, named in grouped(runs.items(), lambda item: item[1].config["command"]).items():
        if len(named) > 1:
            yield loss_plot(f"gapsum {command}", {name: [run] for name, run in named})


def _draw_curve(axes: Axes, run: Run, key: str, **style: Any) -> None:
    points = np.array([(line["step"], line[key]) for line in run.metrics if key in line], dtype=float)
    if not len(points):
        return
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
    axes.plot(*points.T, linewidth=1.2, marker="." if len(points) <= 30 else "", **style)
    if key != "loss" and run.best:
        best = points[points[:, 0] == run.best["step"]]
        axes.plot(*best.T, "o", color="#444444", fillstyle="none", markersize=9, gid="best checkpoint")


def bar_plot(bars: Sequence[Bar]) -> Plot:
    colours = dict(zip(dict.fromkeys(bar.model for bar in bars), itertools.cycle(_COLOURS)))
    groups = grouped(bars, lambda bar: bar.group)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for place, members in enumerate(groups.values()):
            width = 0.8 / len(members)
            for number, bar in enumerate(members):
                x = place - 0.4 + (number + 0.5) * width
                axes.bar(x, bar.height, 0.92 * width, color=colours[bar.model], gid=bar.model, zorder=2)
                axes.vlines(x, bar.low, bar.high, color="#222222", linewidth=1.2, zorder=3)
        axes.axhline(1, color="#444444", linestyle="--", linewidth=1)
        axes.set_xticks(range(len(groups)), map(_printable, groups), rotation=30 * (len(groups) > 6))
        axes.set(ylabel="relative to the first bar")
        axes.grid(visible=False, axis="x")

    return Plot("Normalised ROUGE", draw)


def analysis_plot(run: Run) -> Plot | None:
    """Where extracted sentences stand beside the oracle's, or else novel n-grams beside the references'."""
    if not run.scores:
        return None
    if run.oracle:
        counts = {"extracted": run.scores["positions"], "oracle": run.oracle["positions"]}
        series = {name: [100 * n / max(sum(row), 1) for n in row[:_SENTENCES_SHOWN]] for name, row in counts.items()}
        return _paired_bars("Position of extracted sentences", series, "sentence of the document", "% of those taken")
    sides = {name: run.scores["analyses"][name] for name in ("predictions", "references")}
    series = {name: [side.get(f"novel_{n}grams", math.nan) for n in range(1, 5)] for name, side in sides.items()}
    return _paired_bars("Novel n-grams", series, "n", "% not in the document")


def _paired_bars(title: str, series: Mapping[str, Sequence[float]], across: str, upward: str) -> Plot:
    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for (name, heights), colour, shift in zip(series.items(), _COLOURS, (0.8, 1.2), strict=False):
            axes.bar(np.arange(len(heights)) + shift, heights, 0.4, color=colour, gid=name, zorder=2)
        axes.set(xlabel=across, ylabel=upward, xticks=range(1, max(map(len, series.values())) + 1))
        axes.grid(visible=False, axis="x")

    return Plot(title, draw)
