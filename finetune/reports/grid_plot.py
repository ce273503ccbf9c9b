"""Plots a sweep's validation and test scores against the values of each setting in `--grid`."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from finetune.reports.plots import COLOURS, DARK_GREY, Plot, add_panels, inches_for_panels, printable
from finetune.reports.sweeps.choice import best_grid_point, validation_score
from finetune.reports.sweeps.results import CellResult, ResultRow, SweepScores
from finetune.reports.sweeps.sweep_folder import grid_text
from finetune.training.winner.record import mean_rouge
from gapsum.runtime.batching import group_by
from gapsum.runtime.credentials import redact
from gapsum.training.run import RunFolder

# Positive values get a logarithmic axis if the largest is at least this many times the smallest.
_MIN_LOG_RANGE = 8
# The ticks are slanted if those of a row of panels are longer than this. They may be unevenly spaced.
_MAX_LEVEL_TICK_CHARACTERS = 40
_MAX_VALUE_CHARACTERS = 24


@dataclass(frozen=True)
class _Slice:
    """The grid points of one model and size that differ from the chosen point in one setting at most."""

    chosen: ResultRow
    setting: str
    cells_by_value: dict[Any, list[CellResult]]

    @property
    def is_decided(self) -> bool:
        """Return whether validation tells the points apart. If not, the table shows the first."""
        tested = [runs for cells in self.cells_by_value.values() if (runs := ResultRow(cells).runs)]
        return best_grid_point(tested) is not None


def grid_plots(results: SweepScores, dataset: str) -> dict[str, Plot]:
    """Return a plot for each setting that varies on a data set, with a panel for each model and size, by its flag."""
    rows = [row for row in results.rows_by_dataset[dataset] if row.runs]
    plots = {}
    for setting in sorted({name for row in rows for name in row.cell.grid}):
        slices = [_slice_through(row, setting, results.cells) for row in rows if setting in row.cell.grid]
        if slices := [piece for piece in slices if len(piece.cells_by_value) > 1]:
            flag = setting.replace("_", "-")
            draw = functools.partial(_draw, slices)
            plots[flag] = Plot(f"{dataset}: scores by --{flag}", draw, inches_for_panels(len(slices)))
    return plots


def _slice_through(chosen: ResultRow, setting: str, cells: Sequence[CellResult]) -> _Slice:
    def differs_only_in_setting(result: CellResult) -> bool:
        cell, centre = result.cell, chosen.cell
        is_same_row = (cell.dataset, cell.model, cell.examples) == (centre.dataset, centre.model, centre.examples)
        return is_same_row and setting in cell.grid and {**cell.grid, setting: centre.grid[setting]} == centre.grid

    by_value = group_by(filter(differs_only_in_setting, cells), lambda result: result.cell.grid[setting])
    return _Slice(chosen, setting, by_value)


def _test_score(run: RunFolder) -> float | None:
    return mean_rouge(run.test_scores) if run.test_scores else None


def _draw(slices: Sequence[_Slice], figure: Figure) -> None:
    for axes, piece in zip(add_panels(figure, len(slices)), slices, strict=True):
        positions = _lay_out_values(axes, list(piece.cells_by_value), len(slices))
        _draw_scores(axes, piece, positions, validation_score, "validation", COLOURS[0])
        _draw_scores(axes, piece, positions, _test_score, "test", COLOURS[1])
        grid = piece.chosen.cell.grid
        mark = "chosen on validation" if piece.is_decided else "shown in the table"
        chosen_x = positions[grid[piece.setting]]
        axes.axvline(chosen_x, color=COLOURS[2], linewidth=14, alpha=0.18, solid_capstyle="butt", zorder=1, gid=mark)
        if any(result.status == "pruned" for cells in piece.cells_by_value.values() for result in cells):
            axes.plot([], [], "o", color=DARK_GREY, markerfacecolor="white", gid="pruned: ruled out on validation")

        title = [f"{piece.chosen.cell.model}, {piece.chosen.labels_text}"]
        if others := grid_text({name: value for name, value in grid.items() if name != piece.setting}):
            title.append(_shorten(others, 2 * _MAX_VALUE_CHARACTERS))
        axes.set_title("\n".join(map(printable, title)), fontsize="medium")
        axes.set(xlabel=piece.setting.replace("_", "-"), ylabel="mean of ROUGE-1, -2 and -L")


def _lay_out_values(axes: Axes, values: Sequence[Any], panels: int) -> dict[Any, float]:
    """Set up the x axis, and return each value's position, from left to right. Only numbers get a scale."""
    if all(type(value) in (int, float) for value in values):
        positions = {value: float(value) for value in sorted(values)}
        labels = [f"{value:g}" for value in positions]
        if min(values) > 0 and max(values) >= _MIN_LOG_RANGE * min(values):
            axes.set_xscale("log")
    else:
        positions = dict(zip(values, itertools.count(0.0)))
        labels = [_shorten(printable(redact(str(value))), _MAX_VALUE_CHARACTERS) for value in values]
    is_crowded = len(labels) * max(map(len, labels)) * min(panels, 3) > _MAX_LEVEL_TICK_CHARACTERS
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(list(positions.values()), labels, **slant)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(x=0.1)
    return positions


def _shorten(text: str, length: int) -> str:
    """Return the text without its middle if it is too long. Values such as prompts differ at either end."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def _draw_scores(
    axes: Axes,
    piece: _Slice,
    positions: dict[Any, float],
    score_of: Callable[[RunFolder], float | None],
    name: str,
    colour: str,
) -> None:
    """Draw a dot for each seed and a line through the means, which are hollow where seeds were pruned."""
    means = {}
    for value, x in positions.items():
        cells = piece.cells_by_value[value]
        scores = [score for result in cells if (score := score_of(result.run)) is not None]
        if not scores:
            continue
        means[x] = statistics.fmean(scores)
        if len(scores) > 1:
            axes.plot([x] * len(scores), scores, ".", color=colour, alpha=0.6, markersize=6)
        face = "white" if any(result.status == "pruned" for result in cells) else colour
        axes.plot(x, means[x], "o", color=colour, markerfacecolor=face, markersize=7, zorder=3)
    if means:
        axes.plot(list(means), list(means.values()), color=colour, linewidth=1.4, gid=name)
