"""A sweep's results as a table for the terminal and for Markdown, and all its cells as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from finetune.reports.results import SCORES, ResultRow, Results, lead_of
from finetune.sweeps.folder import grid_text

_CSV_COLUMNS = (
    *("dataset", "model", "examples", "seed", "grid", "status", "chosen"),
    *SCORES,
    *("test_examples", "steps", "best_step", "validation_criterion", "run", "error"),
)


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold numbers, which are aligned to the right.
    numbers: range = range(0)

    def as_text(self) -> str:
        lines = [[re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text) for text in row] for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(column: int, text: str) -> str:
            padding = " " * (widths[column] - cell_len(text))
            return padding + text if column in self.numbers else text + padding

        return "".join("  ".join(padded(*cell) for cell in enumerate(line)).rstrip() + "\n" for line in lines)

    def as_markdown(self) -> str:
        rule = ["---:" if column in self.numbers else "---" for column in range(len(self.header))]
        lines = [self.header, rule, *([markdown_text(text) for text in row] for row in self.rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def summary_table(results: Results) -> Table:
    with_grid = any(row.cell.grid for row in results.rows)
    lines = []
    for label, rows in results.datasets.items():
        dataset = next((run.marked(label) for row in rows for run in row.runs), label)
        if lead := lead_of(run for row in rows for run in row.runs):
            name, scores = lead
            lines.append([dataset, name, "", "", *(f"{scores[score]:5.2f}" for score in SCORES), ""])
        for row in rows:
            means = (_mean_and_spread(row, score) for score in SCORES)
            grid = grid_text(row.cell.grid) if row.runs else ""
            lines.append([dataset, row.cell.model, row.size, _seeds(row), *means, grid])
    header = ["Data set", "Model", "Examples", "Runs", *SCORES.values(), *["Grid point"] * with_grid]
    return Table(header, [line[: len(header)] for line in lines], range(2, 4))


def _seeds(row: ResultRow) -> str:
    return str(len(row.runs)) + ("" if len(row.runs) == len(row.outcomes) else f" of {len(row.outcomes)}")


def _mean_and_spread(row: ResultRow, score: str) -> str:
    if not row.runs:
        return "-"
    spread = row.spread(score)
    return f"{row.mean(score):5.2f}" + ("" if spread is None else f" ± {spread:.2f}")


def cells_csv(results: Results) -> str:
    chosen = {outcome.cell.name for row in results.rows if row.runs for outcome in row.outcomes}
    rows: list[Sequence[object]] = [_CSV_COLUMNS]
    for outcome in results.outcomes:
        cell, run = outcome.cell, outcome.run
        examples = ResultRow([outcome]).examples
        values = [
            *(cell.dataset, cell.model, "all" if examples is None else examples, cell.seed, grid_text(cell.grid)),
            *(outcome.status, int(cell.name in chosen)),
            *(run.scores.get(name) for name in (*SCORES, "count")),
            *(run.config.get("finished_steps"), run.best.get("step"), run.best.get("criterion"), cell.name),
            outcome.failure if outcome.status == "failed" else None,
        ]
        rows.append(values)
    return as_csv(rows)


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(value) if isinstance(value, str) else value for value in row] for row in rows)
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if re.match(r"[\t\r]|\s*[=+\-@]", text) else text
