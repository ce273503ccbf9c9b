"""A sweep's results as a table for the terminal and for Markdown, and all its cells as CSV."""

from collections.abc import Mapping, Sequence
from typing import Any

from finetune.display.tables import Table, as_csv
from finetune.evaluation.analyses import MEASURES
from finetune.reports.results import ResultRow, Results
from finetune.reports.run import SCORES
from finetune.reports.sweep_folder import grid_text

_CSV_COLUMNS = (
    *("dataset", "model", "examples", "seed", "grid", "status", "chosen"),
    *SCORES,
    *("test_examples", "steps", "best_step", "validation_criterion", "run", "error"),
)
_BESIDE_ROUGE = ("support", "novel_2grams")


def summary_table(results: Results) -> Table:
    with_grid = any(row.cell.grid for row in results.rows)
    # Copying raises support, so novelty stands beside it.
    measures = _BESIDE_ROUGE if any(row.analysed("support") is not None for row in results.rows) else ()
    lines = []
    for label, rows in results.datasets.items():
        dataset = next((run.marked(label) for row in rows for run in row.runs), label)
        for name, scores in results.others[label].items():
            means = (f"{scores[score]:5.2f}" for score in SCORES)
            beside = (_measure(name, scores["analyses"]["predictions"].get(name)) for name in measures)
            lines.append([dataset, name, "", "", *means, _interval(scores["intervals"]), *beside, ""])
        for row in rows:
            means = (_mean_and_spread(row, score) for score in SCORES)
            interval, grid = (_interval(row.intervals()), grid_text(row.cell.grid)) if row.runs else ("", "")
            beside = (_measure(name, row.analysed(name)) for name in measures)
            lines.append([dataset, row.cell.model, row.size, _seeds(row), *means, interval, *beside, grid])
    header = [
        "Data set",
        "Model",
        "Examples",
        "Runs",
        *SCORES.values(),
        "95% interval of ROUGE-1",
        *(MEASURES[name][0] for name in measures),
        *["Grid point"] * with_grid,
    ]
    return Table(header, [line[: len(header)] for line in lines], range(2, 4))


def table_rows(results: Results) -> list[dict[str, Any]]:
    """The same as numbers. LEAD and outside systems have no `examples`."""
    lines = []
    for dataset, rows in results.datasets.items():
        for name, scores in results.others[dataset].items():
            shown = {key: scores[key] for key in (*SCORES, "intervals")}
            lines.append({"dataset": dataset, "model": name, "examples": None, **shown})
        for row in (row for row in rows if row.runs):
            shown = {score: row.mean(score) for score in SCORES} | {"intervals": row.intervals()}
            shown |= {} if (support := row.analysed("support")) is None else {"support": support}
            lines.append({"dataset": dataset, "model": row.cell.model, "examples": row.examples, **shown})
    return lines


def _measure(name: str, value: float | None) -> str:
    return "-" if value is None else f"{value:.{MEASURES[name][1]}f}"


def _interval(intervals: Mapping[str, Sequence[float]]) -> str:
    return "{:.2f} to {:.2f}".format(*intervals["rouge1"])


def _seeds(row: ResultRow) -> str:
    return str(len(row.runs)) + ("" if len(row.runs) == len(row.outcomes) else f" of {len(row.outcomes)}")


def _mean_and_spread(row: ResultRow, score: str) -> str:
    if not row.runs:
        return "-"
    spread = row.spread(score)
    return f"{row.mean(score):5.2f}" + ("" if spread is None else f" ± {spread:.2f}")


def cells_csv(results: Results) -> str:
    chosen = {outcome.cell.name for row in results.rows if row.runs for outcome in row.outcomes}
    measures = _BESIDE_ROUGE if any("support" in run.scores for run in results.runs.values()) else ()
    rows: list[Sequence[object]] = [_CSV_COLUMNS + measures]
    for outcome in results.outcomes:
        cell, run = outcome.cell, outcome.run
        alone = ResultRow([outcome])
        examples = alone.examples
        values = [
            *(cell.dataset, cell.model, "all" if examples is None else examples, cell.seed, grid_text(cell.grid)),
            *(outcome.status, int(cell.name in chosen)),
            *(run.scores.get(name) for name in (*SCORES, "count")),
            *(run.config.get("finished_steps"), run.best.get("step"), run.best.get("criterion"), cell.name),
            outcome.failure if outcome.status == "failed" else None,
            *map(alone.analysed, measures),
        ]
        rows.append(values)
    return as_csv(rows)
