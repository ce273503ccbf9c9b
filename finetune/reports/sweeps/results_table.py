"""Lays out a sweep's results: as a table for people, as numbers for Python, and cell by cell as `results.csv`."""

from collections.abc import Mapping, Sequence
from typing import Any

from finetune.display.score_table import ScoreRow, ScoreTable, format_interval
from finetune.display.tables import format_csv
from finetune.evaluation.analyses import MEASURES
from finetune.reports.runs import with_recall_note
from finetune.reports.sweeps.costs import COST_TITLES, DEVICE_TITLE, MeanCost, devices_of
from finetune.reports.sweeps.results import CellResult, ResultRow, SweepScores
from finetune.reports.sweeps.sweep_folder import grid_text
from gapsum.text.rouge import ROUGE_TYPES

# Shown if the runs checked their summaries. Copying raises the support, so the share of novel bigrams stands beside it.
_SUPPORT_MEASURES = ("support", "novel_2grams")
_INTERVAL_TITLE = "95% interval of ROUGE-1"
_GRID_TITLE = "Grid point"
_CSV_COLUMNS = (
    *("dataset", "model", "examples", "seed", "grid", "status", "chosen"),
    *ROUGE_TYPES,
    *("test_examples", "steps", "best_step", "validation_criterion", "run", "error"),
)
_COST_KEYS = ("parameters", "training_seconds", "documents_per_second", "device")
# These follow the columns of `--support`, which programs may read by their places.
_LAST_CSV_COLUMNS = (*_COST_KEYS, *(f"validation_{kind}" for kind in ROUGE_TYPES))


def sweep_table(results: SweepScores) -> ScoreTable:
    """Return the sweep's table: for each data set its baselines, and then a row for each model and size."""
    rows = []
    for dataset, result_rows in results.rows_by_dataset.items():
        runs = results.tested_runs(dataset)
        label = with_recall_note(dataset, runs[0]) if runs else dataset
        rows += [_baseline_row(label, name, scores) for name, scores in results.baselines[dataset].items()]
        rows += [_model_row(label, row) for row in result_rows]
    extra_titles = [_INTERVAL_TITLE]
    if any(row.mean_measure("support") is not None for row in results.rows):
        for measure in _SUPPORT_MEASURES:
            title, _ = MEASURES[measure]
            extra_titles.append(title)
    if any(row.cell.grid for row in results.rows):
        extra_titles.append(_GRID_TITLE)
    extra_titles += [title for title in COST_TITLES if any(row.extras.get(title, "-") != "-" for row in rows)]
    if len(devices_of([run for row in results.rows for run in row.runs])) > 1:
        extra_titles.append(DEVICE_TITLE)
    # The scores stay aligned to the left, since only some of them are followed by a standard deviation.
    return ScoreTable(
        ["Data set", "Model", "Examples", "Runs"], rows, ROUGE_TYPES, extra_titles, right_aligned=range(2, 4)
    )


def describe_costs(results: SweepScores) -> list[str]:
    """Return the sentences that explain the table's columns of costs, if it has any."""
    runs = [run for row in results.rows for run in row.runs]
    sentences = []
    if any(run.training_seconds for run in runs):
        sentences.append("Training is the time of one seed's steps, without start-up, validation and the test.")
    if devices := [device for device in devices_of(runs) if device]:
        sentences.append(f"Documents/s is the speed of the test on one device ({'; '.join(devices)}).")
    return sentences


def _baseline_row(dataset: str, name: str, scores: Mapping[str, Any]) -> ScoreRow:
    extras = {_INTERVAL_TITLE: format_interval(scores, "rouge1")} | _measure_cells(scores["analyses"]["predictions"])
    return ScoreRow([dataset, name, "", ""], scores, _format_mean, extras)


def _model_row(dataset: str, row: ResultRow) -> ScoreRow:
    finished, planned = len(row.runs), len(row.seeds)
    runs = str(finished) if finished == planned else f"{finished} of {planned}"
    extras = _measure_cells({measure: row.mean_measure(measure) for measure in _SUPPORT_MEASURES})
    scores = {}
    if row.runs:
        scores = row.mean_scores() | {"deviations": {kind: row.standard_deviation(kind) for kind in ROUGE_TYPES}}
        extras |= {_INTERVAL_TITLE: format_interval(scores, "rouge1"), _GRID_TITLE: grid_text(row.cell.grid)}
        extras |= row.cost.table_cells()
    return ScoreRow([dataset, row.cell.model, row.size_label, runs], scores, _format_mean, extras)


def _format_mean(scores: Mapping[str, Any], metric: str) -> str:
    """Return the score, padded so that decimal points line up, with its standard deviation if it has one."""
    mean = f"{scores[metric]:5.2f}"
    deviation = scores.get("deviations", {}).get(metric)
    return mean if deviation is None else f"{mean} ± {deviation:.2f}"


def _measure_cells(values: Mapping[str, float | None]) -> dict[str, str]:
    """Return the cells of the support and the novel bigrams, by the titles of their columns."""
    cells = {}
    for measure in _SUPPORT_MEASURES:
        title, decimals = MEASURES[measure]
        value = values.get(measure)
        cells[title] = "-" if value is None else f"{value:.{decimals}f}"
    return cells


def sweep_table_numbers(results: SweepScores) -> list[dict[str, Any]]:
    """Return the rows of `sweep_table` that have scores, as numbers. For a baseline, `examples` is None."""
    rows = []
    for dataset, result_rows in results.rows_by_dataset.items():
        for name, scores in results.baselines[dataset].items():
            rows.append({"dataset": dataset, "model": name, "examples": None, **_rouge_numbers(scores)})
        for row in result_rows:
            if not row.runs:
                continue
            values: dict[str, Any] = {"dataset": dataset, "model": row.cell.model, "examples": row.examples}
            values |= _rouge_numbers(row.mean_scores()) | _cost_numbers(row.cost)
            if (support := row.mean_measure("support")) is not None:
                values["support"] = support
            rows.append(values)
    return rows


def _rouge_numbers(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return the means and their intervals. Each end also has a key of its own, to be a column of a data frame."""
    numbers = {key: scores[key] for key in (*ROUGE_TYPES, "intervals")}
    for kind in ROUGE_TYPES:
        numbers[f"{kind}_low"], numbers[f"{kind}_high"] = scores["intervals"][kind]
    return numbers


def _cost_numbers(cost: MeanCost) -> dict[str, Any]:
    return {key: getattr(cost, key) for key in _COST_KEYS}


def cells_csv(results: SweepScores) -> str:
    """Return the text of `results.csv`, which has a row for every cell, whether its grid point was chosen or not."""
    chosen_cells = {seed.cell.name for row in results.rows if row.runs for seed in row.seeds}
    columns = list(_CSV_COLUMNS)
    if any("support" in run.test_scores for run in results.runs.values()):
        columns += _SUPPORT_MEASURES
    columns += _LAST_CSV_COLUMNS
    rows: list[Sequence[object]] = [columns]
    for result in results.cells:
        values = _csv_values(result, is_chosen=result.cell.name in chosen_cells)
        rows.append([values[column] for column in columns])
    return format_csv(rows)


def _csv_values(result: CellResult, is_chosen: bool) -> dict[str, object]:
    """Return one cell's values by column. None becomes an empty field."""
    cell, run = result.cell, result.run
    single_seed = ResultRow([result])
    return {
        "dataset": cell.dataset,
        "model": cell.model,
        "examples": "all" if single_seed.examples is None else single_seed.examples,
        "seed": cell.seed,
        "grid": grid_text(cell.grid),
        "status": result.status,
        "chosen": int(is_chosen),
        **{kind: run.test_scores.get(kind) for kind in ROUGE_TYPES},
        "test_examples": run.test_scores.get("count"),
        "steps": run.finished_steps,
        "best_step": run.best_step,
        "validation_criterion": run.best_criterion,
        "run": cell.name,
        "error": result.failure if result.status == "failed" else None,
        **{measure: single_seed.mean_measure(measure) for measure in _SUPPORT_MEASURES},
        **_cost_numbers(single_seed.cost),
        **{f"validation_{kind}": run.validation_scores.get(kind) for kind in ROUGE_TYPES},
    }
