"""Makes the tables that a report shows of a ladder of small pretraining runs."""

from collections.abc import Iterator

from finetune.display.tables import Table
from gapsum.training.ladder.folder import Ladder
from gapsum.training.ladder.laws import Rung

_SIZE_COLUMNS = ["Width", "N", "D"]


def describe_laws(ladder: Ladder) -> list[str]:
    """Return the two fitted laws, and what their symbols mean."""
    return [
        f"Loss on removed gaps = {ladder.loss}",
        f"Best learning rate = {ladder.learning_rate}, "
        f"for {ladder.settings['optimizer']} with batches of {ladder.settings['batch_size']:,}",
        "N counts the parameters outside the embedding matrix, and D the source and target tokens.",
    ]


def rungs_table(ladder: Ladder) -> Table:
    """Return each rung's loss at each learning rate, its best learning rate, and the probe of its best run."""
    rates = sorted({rate for rung in ladder.rungs for rate in rung.losses})
    has_probe = any(rung.probe for rung in ladder.rungs)
    header = [*_SIZE_COLUMNS, *(f"Loss at {rate:g}" for rate in rates), "Best rate"]
    if has_probe:
        header += ["Probe ROUGE-1", "Bits per byte"]
    rows = []
    for rung in ladder.rungs:
        losses = [f"{rung.losses[rate]:.3f}" if rate in rung.losses else "-" for rate in rates]
        row = [*_size_cells(rung), *losses, _best_rate_cell(rung)]
        if has_probe:
            row += [f"{rung.probe.rouge1:.2f}", f"{rung.probe.bits_per_byte:.3f}"] if rung.probe else ["-", "-"]
        rows.append(row)
    return Table(header, rows, range(len(header)))


def held_out_table(ladder: Ladder) -> Table | None:
    """Return what the smaller widths predict for the largest, or None if they are too few to fit.

    For comparison, the last column is the error of assuming that the largest model is no better than the one before.
    """
    smaller = ladder.without_largest()
    if smaller is None:
        return None
    next_smaller = {rung.steps: rung for rung in smaller.rungs if rung.parameters == smaller.max_parameters}
    rows = []
    for rung in ladder.rungs:
        if rung.parameters < ladder.max_parameters:
            continue
        loss = smaller.loss(rung.parameters, rung.tokens)
        rate = smaller.learning_rate(rung.parameters, rung.tokens)
        neighbour = next_smaller.get(rung.steps)
        rate_cells = [_best_rate_cell(rung), f"{rate:.2g}", f"{rate / rung.best_rate:.2f}"]
        loss_cells = [f"{rung.lowest_loss:.3f}", f"{loss:.3f}", _error_cell(loss, rung)]
        baseline_cell = _error_cell(neighbour.lowest_loss, rung) if neighbour else "-"
        rows.append([*_size_cells(rung), *rate_cells, *loss_cells, baseline_cell])
    header = [*_SIZE_COLUMNS, "Best rate", "Predicted", "Ratio", "Loss", "Predicted", "Error", "Next smaller model"]
    return Table(header, rows, range(len(header)))


def ladder_paragraphs(ladder: Ladder) -> Iterator[str]:
    """Yield the tables and the laws, for the terminal."""
    yield rungs_table(ladder).as_text()
    yield "\n".join(describe_laws(ladder)) + "\n"
    if held_out := held_out_table(ladder):
        yield f"The largest width, as the others predict it\n{held_out.as_text()}"


def _size_cells(rung: Rung) -> list[str]:
    return [str(rung.width), f"{rung.parameters:,}", f"{rung.tokens / 1e6:,.2f}M"]


def _best_rate_cell(rung: Rung) -> str:
    """Return the best learning rate, as a bound if it is the lowest or the highest that was tried."""
    if rung.is_bracketed:
        return f"{rung.best_rate:.2g}"
    bound = "<=" if rung.best_rate == min(rung.losses) else ">="
    return f"{bound} {rung.best_rate:g}"


def _error_cell(predicted_loss: float, rung: Rung) -> str:
    return f"{predicted_loss / rung.lowest_loss - 1:+.1%}"
