"""Draws what a ladder has measured, and the laws that are fitted to it."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from finetune.reports.plots import COLOURS, Plot
from gapsum.runtime.batching import group_by
from gapsum.training.ladder.folder import Ladder
from gapsum.training.ladder.laws import Rung

# A law is drawn this far beyond the measured sizes, as a factor.
_MARGIN = 1.5
_LOSS_LABEL = "loss on removed gaps"


def ladder_plots(ladder: Ladder) -> list[Plot]:
    """Return the plot of the laws, and that of each run's loss against its learning rate."""
    return [
        Plot("Measured points, and the fitted laws as lines", lambda figure: _draw_laws(figure, ladder)),
        Plot("Loss against the learning rate", lambda figure: _draw_rates(figure, ladder)),
    ]


def _draw_laws(figure: Figure, ladder: Ladder) -> None:
    """Draw the loss and the best learning rate against the size, with a colour for each length of training."""
    loss_axes, rate_axes = figure.subplots(1, 2)
    sizes = sorted({rung.parameters for rung in ladder.rungs})
    drawn_sizes = np.geomspace(sizes[0] / _MARGIN, sizes[-1] * _MARGIN)
    for rungs, colour in zip(_by_length(ladder), itertools.cycle(COLOURS)):
        parameters, tokens = [rung.parameters for rung in rungs], rungs[0].tokens
        loss_axes.plot(parameters, [rung.lowest_loss for rung in rungs], "o", color=colour, gid=_length_name(rungs[0]))
        loss_axes.plot(drawn_sizes, [ladder.loss(size, tokens) for size in drawn_sizes], color=colour, linewidth=1)
        rate_axes.plot(parameters, [rung.best_rate for rung in rungs], "o", color=colour)
        rates = [ladder.learning_rate(size, tokens) for size in drawn_sizes]
        rate_axes.plot(drawn_sizes, rates, color=colour, linewidth=1)

    for axes in (loss_axes, rate_axes):
        axes.set(xscale="log", xlabel="parameters outside the embedding matrix")
        axes.set_xticks(sizes, map(EngFormatter(places=1, sep=""), sizes))
        axes.xaxis.set_minor_locator(NullLocator())
    loss_axes.set(ylabel=_LOSS_LABEL)
    rate_axes.set(yscale="log", ylabel="best learning rate")
    tried_rates = _tried_rates(ladder)
    rate_axes.set_yticks(tried_rates, [f"{rate:g}" for rate in tried_rates])
    rate_axes.yaxis.set_minor_locator(NullLocator())


def _draw_rates(figure: Figure, ladder: Ladder) -> None:
    """Draw a panel for each length of training, with a colour for each width."""
    by_length = _by_length(ladder)
    colours = dict(zip(sorted({rung.width for rung in ladder.rungs}), itertools.cycle(COLOURS)))
    (panels,) = figure.subplots(1, len(by_length), squeeze=False)
    for axes, rungs in zip(panels, by_length, strict=True):
        for rung in rungs:
            rates, losses = zip(*sorted(rung.losses.items()), strict=True)
            axes.plot(rates, losses, "o-", color=colours[rung.width], linewidth=1.2, gid=f"width {rung.width}")
        axes.set(title=_length_name(rungs[0]))
        _label_rate_axis(axes, _tried_rates(ladder))
    panels[0].set(ylabel=_LOSS_LABEL)


def _label_rate_axis(axes: Axes, rates: list[float]) -> None:
    axes.set(xscale="log", xlabel="learning rate")
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.xaxis.set_minor_locator(NullLocator())


def _by_length(ladder: Ladder) -> list[list[Rung]]:
    """Return the rungs of each number of steps, from the shortest training up."""
    by_steps = group_by(ladder.rungs, lambda rung: rung.steps)
    return [by_steps[steps] for steps in sorted(by_steps)]


def _tried_rates(ladder: Ladder) -> list[float]:
    return sorted({rate for rung in ladder.rungs for rate in rung.losses})


def _length_name(rung: Rung) -> str:
    return f"{rung.steps:,} steps, {rung.tokens / 1e6:,.1f}M tokens"
