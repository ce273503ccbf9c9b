"""Draws a report's plots, as SVG for the page and as PNG files for a sweep's folder.

A line or bar appears in the legend under the name that it is given as `gid`. Matplotlib's own `label` would not do,
since it hides names that start with an underscore.
"""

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

from finetune.display.score_table import METRIC_TITLES
from finetune.evaluation.statistics import FloatArray
from finetune.reports.phases import phase_starts
from finetune.reports.published import few_shot_scores, full_data_scores
from finetune.reports.runs import catalog_entry, paper_metrics
from finetune.reports.sweeps.comparison import Bar, comparison_bars
from finetune.reports.sweeps.results import ResultRow, SweepScores
from finetune.reports.sweeps.sweep_folder import safe_file_name
from gapsum.runtime.batching import group_by
from gapsum.training.reporting.probe_scores import PROBE_TITLES
from gapsum.training.run import RunFolder

# Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#f0e442", "#555555")
DARK_GREY, _LIGHT_GREY = "#444444", "#888888"
# LEAD is grey. Outside systems take the palette backwards, so that they differ from the models as long as possible.
_BASELINE_COLOURS = (DARK_GREY, *reversed(COLOURS[:6]))
MARKERS = "osD^v"
_MAX_CURVE_POINTS = 600
_MAX_POINTS_WITH_MARKERS = 30
_MAX_SENTENCE_POSITIONS = 20
_USUAL_INCHES = (10.5, 3.7)
_MAX_PANELS_IN_A_ROW = 3
_LEGEND_CHARACTERS_PER_INCH = 12.4
_CURVE_TITLES = {
    "loss": "Training loss",
    "validation_loss": "Validation loss",
    "validation_loss_removed_gaps": "Validation loss on removed gaps",
    "validation_rouge2": "Validation ROUGE-2",
}
_LEAD_KEY = "probe_lead_rouge1"
_STYLE = {
    "text.parse_math": False,  # A dollar sign in a name does not start a formula.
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
    """A figure that is drawn only when its image is asked for."""

    title: str
    draw: Callable[[Figure], None]
    # The width and the height.
    inches: tuple[float, float] = _USUAL_INCHES

    def as_bytes(self, file_format: Literal["svg", "png"]) -> bytes:
        """Draw the figure with its title and legend, and return the image file."""
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure = Figure(figsize=self.inches, layout="constrained")
            figure.suptitle(printable(self.title), fontweight="bold")
            self.draw(figure)
            _add_legend(figure)
            file = io.BytesIO()
            figure.savefig(file, format=file_format, dpi=130, metadata={"Date": None} if file_format == "svg" else None)
        return file.getvalue()


def printable(text: str) -> str:
    """Return the text with spaces for its unprintable characters, which SVG cannot hold."""
    return "".join(character if character.isprintable() else " " for character in text)


def _add_legend(figure: Figure) -> None:
    """Add one legend below all panels, with an entry for each `gid`, and keep those names out of the SVG's ids."""
    entries = {}
    for axes in figure.axes:
        for artist in (*axes.lines, *axes.patches):
            if name := artist.get_gid():
                entries[name] = artist
            artist.set_gid(None)
    if not entries:
        return
    entry_width = max(len(name) for name in entries) + 6  # With the sample of the line.
    fitting_columns = int(figure.get_figwidth() * _LEGEND_CHARACTERS_PER_INCH / entry_width)
    columns = max(1, min(len(entries), fitting_columns))
    figure.legend(entries.values(), map(printable, entries), loc="outside lower center", ncols=columns)


def inches_for_panels(count: int) -> tuple[float, float]:
    """Return the size of a figure that `add_panels` will fill."""
    width, height = _USUAL_INCHES
    return width, height + 2.9 * ((count - 1) // _MAX_PANELS_IN_A_ROW)


def add_panels(figure: Figure, count: int) -> list[Axes]:
    """Add this many panels to the figure, in as many rows as they need."""
    columns = min(count, _MAX_PANELS_IN_A_ROW)
    return [figure.add_subplot(math.ceil(count / columns), columns, number + 1) for number in range(count)]


def model_colours(rows: Sequence[ResultRow]) -> dict[str, str]:
    """Return the colour of each model, so that the plots of the same rows agree."""
    return dict(zip(dict.fromkeys(row.cell.model for row in rows), itertools.cycle(COLOURS)))


def sweep_plots(results: SweepScores) -> dict[str, Plot]:
    """Return a sweep's plots by the paths of their files inside its folder, without `.png`."""
    plots = {}
    if bars := comparison_bars([results]):
        plots["comparison"] = comparison_plot(bars)
    for dataset, rows in results.rows_by_dataset.items():
        if plot := rouge_plot(dataset, rows, results.baselines[dataset]):
            plots[f"{safe_file_name(dataset)}/rouge"] = plot
        for model, plot in loss_plots_by_model(rows).items():
            plots[f"{safe_file_name(dataset)}/{safe_file_name(model)}/loss"] = plot
    return plots


# ROUGE against the number of examples


def rouge_plot(dataset: str, rows: Sequence[ResultRow], baselines: Mapping[str, Any]) -> Plot | None:
    """Return three panels of ROUGE against the number of examples on one data set, or None if no run was tested."""
    tested = [row for row in rows if row.runs]
    if not tested:
        return None
    first_run = tested[0].runs[0]
    known = catalog_entry(first_run)
    few_shot, full_data = few_shot_scores(known), full_data_scores(known)
    scale = _ExamplesScale(sorted({*map(_examples_of, tested), *few_shot}))

    def draw(figure: Figure) -> None:
        for panel, (axes, metric) in enumerate(zip(figure.subplots(1, 3), paper_metrics(first_run), strict=True)):
            _draw_model_curves(axes, tested, metric, scale)
            draw_baselines(axes, baselines, metric)
            if full_data:
                model, published = next(iter(full_data.items()))
                name = f"published: {model}, all examples"
                axes.axhline(published[panel], color=_LIGHT_GREY, linestyle=":", gid=name)
            for size, published in few_shot.items():
                if (score := published[panel]) is not None:
                    name = "published: few examples"
                    axes.plot(scale.position(size), score, "*", color=_LIGHT_GREY, markersize=10, gid=name)
            ticks = scale.ticks()
            axes.set_xticks([scale.position(size) for size in ticks], [f"{size:,}" for size in ticks])
            axes.set(title=METRIC_TITLES[metric], xlabel="training examples")
            _, top = axes.get_ylim()
            axes.set_ylim(0, top * 1.05)

    return Plot(f"{dataset}: ROUGE on {first_run.test_scores['count']:,} test documents", draw)


def _examples_of(row: ResultRow) -> int:
    return row.examples or 0


@dataclass(frozen=True)
class _ExamplesScale:
    """A logarithmic axis for numbers of examples, on which 0 lies one decade left of the smallest other number."""

    # The numbers that the plot shows, in rising order.
    sizes: Sequence[int]

    def position(self, size: int) -> float:
        """Return the x coordinate of a number of examples."""
        if size > 0:
            return math.log10(size)
        smallest = min((other for other in self.sizes if other > 0), default=10)
        return math.log10(smallest) - 1

    def ticks(self) -> list[int]:
        """Return the sizes that lie far enough apart for their labels not to overlap."""
        min_distance = (self.position(self.sizes[-1]) - self.position(self.sizes[0])) / 6.5
        ticks = [self.sizes[0]]
        for size in self.sizes[1:]:
            if self.position(size) - self.position(ticks[-1]) >= min_distance:
                ticks.append(size)
        return ticks


def _draw_model_curves(axes: Axes, rows: Sequence[ResultRow], metric: str, scale: _ExamplesScale) -> None:
    """Draw each model's mean score, inside a band of one standard deviation over the seeds."""
    curves = group_by(rows, lambda row: row.cell.model)
    for (model, curve), colour, marker in zip(curves.items(), itertools.cycle(COLOURS), itertools.cycle(MARKERS)):
        curve.sort(key=_examples_of)
        x = [scale.position(_examples_of(row)) for row in curve]
        low, high = draw_score_curve(axes, x, curve, metric, model, colour, marker)
        axes.vlines(x, low, high, color=colour, linewidth=1, zorder=1.5)  # Over the band, and under the curve.


def draw_score_curve(
    axes: Axes, x: Sequence[float], rows: Sequence[ResultRow], metric: str, name: str, colour: str, marker: str
) -> tuple[FloatArray, FloatArray]:
    """Draw the rows' mean scores inside a band of one standard deviation over the seeds, and return its two edges."""
    mean = np.array([row.mean(metric) for row in rows])
    deviation = np.array([row.standard_deviation(metric) or 0 for row in rows])
    low, high = mean - deviation, mean + deviation
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.plot(x, mean, color=colour, marker=marker, markersize=4.5, gid=name)
    return low, high


def draw_baselines(axes: Axes, baselines: Mapping[str, Any], metric: str) -> None:
    """Draw a dashed line at the score of each baseline."""
    for (name, scores), colour in zip(baselines.items(), itertools.cycle(_BASELINE_COLOURS)):
        axes.axhline(scores[metric], color=colour, linestyle="--", linewidth=1.2, gid=name)


# Training and validation curves


def loss_plot(title: str, groups: Mapping[str, Sequence[RunFolder]]) -> Plot | None:
    """Return training and validation curves with a colour for each group of runs, or None if none was logged."""
    return _curves_plot(title, groups, _CURVE_TITLES)


def probe_plot(title: str, groups: Mapping[str, Sequence[RunFolder]]) -> Plot | None:
    """Return the curves of `pretrain --probe`, with LEAD beside ROUGE-1, or None if no run was probed."""
    panel_titles = {key: panel_title for key, panel_title in PROBE_TITLES.items() if key != _LEAD_KEY}
    return _curves_plot(f"{title}: probe", groups, panel_titles)


def _curves_plot(title: str, groups: Mapping[str, Sequence[RunFolder]], panel_titles: Mapping[str, str]) -> Plot | None:
    """Return a panel for each key of `panel_titles` that any run has logged, or None if there is none."""
    logged_keys = {key for runs in groups.values() for run in runs for line in run.logged_metrics for key in line}
    keys = [key for key in panel_titles if key in logged_keys]
    if not keys:
        return None

    def draw(figure: Figure) -> None:
        (panels,) = figure.subplots(1, len(keys), squeeze=False, sharex=True)
        for axes, key in zip(panels, keys, strict=True):
            for (name, runs), colour in zip(groups.items(), itertools.cycle(COLOURS)):
                for run in runs:
                    _draw_logged_curve(axes, run, key, name, colour)
            if key == "probe_rouge1":
                _draw_lead(axes, groups)
            axes.set(title=panel_titles[key], xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5 if len(keys) < 4 else 3, integer=True))
            axes.xaxis.set_major_formatter("{x:,.0f}")

    return Plot(title, draw)


def loss_plots_by_model(rows: Sequence[ResultRow]) -> dict[str, Plot]:
    """Return a loss plot for each model that trained on one data set, with a colour for each number of examples."""
    plots = {}
    for model, model_rows in group_by(rows, lambda row: row.cell.model).items():
        trained = [row for row in model_rows if row.cell.examples != 0]
        groups = {f"{row.size_label} examples": [seed.run for seed in row.seeds] for row in trained}
        if plot := loss_plot(f"{rows[0].cell.dataset} from {model}", groups):
            plots[model] = plot
    return plots


def loss_plots_by_command(runs: Mapping[str, RunFolder]) -> Iterator[Plot | None]:
    """Yield the curves of each command that made more than one of the runs, with a colour for each run."""
    for command, names in group_by(runs, lambda name: runs[name].command).items():
        if len(names) > 1:
            groups = {name: [runs[name]] for name in names}
            yield loss_plot(f"gapsum {command}", groups)
            yield probe_plot(f"gapsum {command}", groups)


def _draw_logged_curve(axes: Axes, run: RunFolder, key: str, name: str, colour: str) -> None:
    """Draw one key of the run's metrics against the step. A validation curve gets a ring on the best checkpoint."""
    points = np.array([(line["step"], line[key]) for line in run.logged_metrics if key in line], dtype=float)
    if len(points) == 0:
        return
    if len(points) > _MAX_CURVE_POINTS:
        points = np.array([stretch.mean(axis=0) for stretch in np.array_split(points, _MAX_CURVE_POINTS)])
    steps, values = points.T
    marker = "." if len(points) <= _MAX_POINTS_WITH_MARKERS else ""
    axes.plot(steps, values, linewidth=1.2, marker=marker, color=colour, gid=name)
    for step in phase_starts(run):
        axes.axvline(step, color=_LIGHT_GREY, linestyle=":", linewidth=1, gid="start of a phase")
    if key != "loss" and run.best_step is not None:
        best = steps == run.best_step
        axes.plot(
            steps[best], values[best], "o", color=DARK_GREY, fillstyle="none", markersize=9, gid="best checkpoint"
        )


def _draw_lead(axes: Axes, groups: Mapping[str, Sequence[RunFolder]]) -> None:
    """Draw LEAD's ROUGE-1 on the probe's rows: one level line, or a curve for each group if their rows differ."""
    points_by_group = {
        name: [(line["step"], line[_LEAD_KEY]) for run in runs for line in run.logged_metrics if _LEAD_KEY in line]
        for name, runs in groups.items()
    }
    scores = {round(score, 6) for points in points_by_group.values() for _, score in points}
    if len(scores) == 1:
        axes.axhline(scores.pop(), color=DARK_GREY, linestyle="--", linewidth=1.2, gid="LEAD")
        return
    for (name, points), colour in zip(points_by_group.items(), itertools.cycle(COLOURS)):
        if points:
            axes.plot(*np.transpose(points), "_--", linewidth=1.2, color=colour, gid=f"LEAD of {name}")


# Bar charts


def comparison_plot(bars: Sequence[Bar]) -> Plot:
    """Return the chart of the models' relative scores, with a colour for each model and a line for each interval.

    Each data set has a panel with its sizes, unless all have one size. Then they stand side by side.
    """
    colours = dict(zip(dict.fromkeys(bar.model for bar in bars), itertools.cycle(COLOURS)))
    by_dataset = group_by(bars, lambda bar: bar.dataset)
    panels = {dataset: group_by(its_bars, lambda bar: bar.size) for dataset, its_bars in by_dataset.items()}
    if len(panels) > 1 and all(len(sizes) == 1 for sizes in panels.values()):
        panels = {"": by_dataset}

    def draw(figure: Figure) -> None:
        for axes, (title, groups) in zip(add_panels(figure, len(panels)), panels.items(), strict=True):
            _draw_bar_groups(axes, list(groups.values()), colours)
            is_crowded = len(groups) * min(len(panels), _MAX_PANELS_IN_A_ROW) > 6
            axes.set_xticks(range(len(groups)), map(printable, groups), rotation=30 if is_crowded else 0)
            axes.set(title=printable(title), ylabel="share of the best score")

    return Plot("Normalised ROUGE", draw, inches_for_panels(len(panels)))


def _draw_bar_groups(axes: Axes, groups: Sequence[Sequence[Bar]], colours: Mapping[str, str]) -> None:
    width = 0.8 / max(map(len, groups))
    for centre, group in enumerate(groups):
        for number, bar in enumerate(group):
            x = centre + (number - (len(group) - 1) / 2) * width
            axes.bar(x, bar.height, 0.92 * width, color=colours[bar.model], gid=bar.model, zorder=2)
            if bar.interval:
                axes.vlines(x, *bar.interval, color="#222222", linewidth=1.2, zorder=3)
    axes.axhline(1, color=DARK_GREY, linestyle="--", linewidth=1)
    axes.set_ylim(0, 1.2)  # The wide intervals of two seeds must not flatten the bars.
    axes.grid(visible=False, axis="x")


def analysis_plot(run: RunFolder) -> Plot | None:
    """Return the plot of which sentences an extractor picks, or of how novel an abstractive run's n-grams are."""
    if not run.test_scores:
        return None
    if run.oracle_scores:
        series = {
            "extracted": _position_percentages(run.test_scores["positions"]),
            "oracle": _position_percentages(run.oracle_scores["positions"]),
        }
        return _paired_bars("Position of extracted sentences", series, "sentence of the document", "% of those taken")
    series = {}
    for side in ("predictions", "references"):
        measures = run.test_scores["analyses"][side]
        series[side] = [measures.get(f"novel_{n}grams", math.nan) for n in range(1, 5)]
    return _paired_bars("Novel n-grams", series, "n", "% not in the document")


def _position_percentages(counts: Sequence[int]) -> list[float]:
    """Return the percentage of the extracted sentences that stood at each of the first positions of their document."""
    total = max(sum(counts), 1)
    return [100 * count / total for count in counts[:_MAX_SENTENCE_POSITIONS]]


def _paired_bars(title: str, series: Mapping[str, Sequence[float]], x_label: str, y_label: str) -> Plot:
    """Return a chart of two series side by side, at x = 1, 2, 3 and so on."""

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for (name, heights), colour, first_x in zip(series.items(), COLOURS, (0.8, 1.2), strict=False):
            axes.bar(first_x + np.arange(len(heights)), heights, 0.4, color=colour, gid=name, zorder=2)
        longest = max(len(heights) for heights in series.values())
        axes.set(xlabel=x_label, ylabel=y_label, xticks=range(1, longest + 1))
        axes.grid(visible=False, axis="x")

    return Plot(title, draw)
