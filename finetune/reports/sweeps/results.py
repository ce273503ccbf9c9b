"""Gathers a sweep's results: its runs averaged over the seeds, beside LEAD and any outside systems."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cluster.jobs.pruning import reason_for_pruning
from finetune.evaluation.rows import column_aliases, parse_prediction_row
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.statistics import FloatArray, bootstrap_intervals
from finetune.reports.runs import (
    open_redacted,
    read_scores_by_document,
    score_lead_by_document,
    scoring_key,
    shared_lead,
)
from finetune.reports.sweeps.choice import best_grid_point
from finetune.reports.sweeps.costs import MeanCost, mean_cost, mixed_devices_note
from finetune.reports.sweeps.sweep_folder import Cell, SweepFolder, grid_text
from gapsum.io import storage
from gapsum.labelled.catalog import short_name
from gapsum.records import UTF_8, find_files, format_columns, format_location, read_records, record_id
from gapsum.runtime.batching import group_by
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.text.rouge import ROUGE_TYPES
from gapsum.training.run import RunFolder

PREDICTIONS_HELP = (
    "add another system to a sweep's table, from a file with its `prediction` for each test `document` or `id`; "
    "may be repeated"
)


@dataclass(frozen=True)
class CellResult:
    """A cell of a sweep, with its run as it stands."""

    cell: Cell
    run: RunFolder
    # The cause, if the cell's last attempt failed.
    failure: str | None

    @property
    def status(self) -> Literal["finished", "failed", "pruned", "unfinished"]:
        """Return how the cell stands. A cell that has test scores is finished, even if it failed before."""
        if self.run.test_scores:
            return "finished"
        if not self.run.has_begun and reason_for_pruning(self.run.path):
            return "pruned"
        return "unfinished" if self.failure is None else "failed"


@dataclass(frozen=True)
class ResultRow:
    """The cells that differ only in their seed. They share a data set, a model, a size and a grid point."""

    seeds: Sequence[CellResult]

    @property
    def cell(self) -> Cell:
        """Return the first seed's cell, which stands for all of them."""
        return self.seeds[0].cell

    @property
    def runs(self) -> list[RunFolder]:
        """Return the runs that have test scores."""
        return [seed.run for seed in self.seeds if seed.run.test_scores]

    @property
    def examples(self) -> int | None:
        """Return the number of training examples, or None if it is the whole set and no run has counted that yet."""
        if self.cell.examples is not None:
            return self.cell.examples
        return next((seed.run.dataset.train_examples for seed in self.seeds if seed.run.dataset), None)

    @property
    def size_label(self) -> str:
        """Return the number of examples as tables show it, such as "1,000", "all 14,436" or "all"."""
        if self.cell.examples is not None:
            return f"{self.examples:,}"
        return "all" if self.examples is None else f"all {self.examples:,}"

    @property
    def labels_text(self) -> str:
        """Return the number of examples as sentences and plots name it, such as "0 labels" or "all 14,436 labels"."""
        return f"{self.size_label} {'label' if self.examples == 1 else 'labels'}"

    @property
    def size_order(self) -> tuple[bool, int]:
        """Return a key that sorts rows by their number of examples, with the whole set last."""
        return self.cell.examples is None, self.examples or 0

    @property
    def cost(self) -> MeanCost:
        """Return what the model costs to train and to run, as a mean over the seeds."""
        return mean_cost(self.runs)

    def mean(self, metric: str) -> float:
        """Return the mean test score over the seeds."""
        return statistics.fmean(run.test_scores[metric] for run in self.runs)

    def standard_deviation(self, metric: str) -> float | None:
        """Return the sample standard deviation of a test score over the seeds, or None for a single seed."""
        if len(self.runs) < 2:
            return None
        return statistics.stdev(run.test_scores[metric] for run in self.runs)

    def intervals(self) -> dict[str, list[float]]:
        """Return the 95% intervals of the means over the seeds, from resampling the test documents.

        Without the scores by document, the first seed's intervals take their place.
        """
        by_document = read_scores_by_document(self.runs) if len(self.runs) > 1 else None
        if by_document is None:
            return dict(self.runs[0].test_scores["intervals"])
        intervals = bootstrap_intervals(by_document.mean(axis=0), seed=0)
        return dict(zip(ROUGE_TYPES, intervals.tolist(), strict=True))

    def mean_scores(self) -> dict[str, Any]:
        """Return the mean of each kind of ROUGE, and under "intervals" their intervals."""
        return {**{kind: self.mean(kind) for kind in ROUGE_TYPES}, "intervals": self.intervals()}

    def mean_measure(self, measure: str) -> float | None:
        """Return the mean of one of the predictions' analyses, such as "support", or None unless all runs have it."""
        return _mean_of_all([run.test_scores["analyses"]["predictions"].get(measure) for run in self.runs])


def _mean_of_all(values: Sequence[float | None]) -> float | None:
    """Return the mean, or None if there are no values or one is missing."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present and len(present) == len(values) else None


class SweepScores:
    """The results of a sweep as it stands. `predictions` are the values of `--predictions`."""

    def __init__(self, folder: SweepFolder, predictions: Sequence[str] = (), encoding: str = UTF_8) -> None:
        self.folder = folder
        self.path = folder.path
        # Warnings for the reader of the table.
        self.notes: list[str] = []
        self.cells = [
            CellResult(cell, open_redacted(folder.folder_of(cell)), folder.failures.get(cell.name))
            for cell in _in_table_order(folder)
        ]
        self.runs = {result.cell.name: result.run for result in self.cells}
        # A row for each data set, model and size, with the grid point that validation chose.
        grids = group_by(self.cells, lambda result: (result.cell.dataset, result.cell.model, result.cell.examples))
        self.rows = [self._choose_grid_point(cells) for cells in grids.values()]
        self.rows_by_dataset = group_by(self.rows, lambda row: row.cell.dataset)
        # The scores of LEAD and of the outside systems, by data set and then by name.
        self.baselines = {dataset: shared_lead(self.tested_runs(dataset)) for dataset in self.rows_by_dataset}
        self._baselines_by_document: dict[tuple[str, str], FloatArray | None] = {}
        for argument in predictions:
            self._add_outside_system(OutsideSystem(argument, encoding))
        if note := mixed_devices_note([run for row in self.rows for run in row.runs]):
            self.notes.append(note)

    def comparable_rows(self, dataset: str) -> tuple[list[ResultRow], list[ResultRow]]:
        """Return a data set's tested rows that share the baselines' documents and scoring, and the other tested rows.

        There are others only if a later command added a model with another `--test-examples`, for example.
        """
        tested = [row for row in self.rows_by_dataset[dataset] if row.runs]
        comparable, *others = list(group_by(tested, lambda row: scoring_key(row.runs[0])).values()) or [[]]
        return comparable, [row for rows in others for row in rows]

    def baseline_by_document(self, dataset: str, name: str) -> FloatArray | None:
        """Return a baseline's ROUGE as [documents, kinds], or None if the test documents are gone."""
        if (dataset, name) not in self._baselines_by_document:  # Runs store only the means of LEAD.
            self._baselines_by_document[dataset, name] = score_lead_by_document(self.tested_runs(dataset)[0])
        return self._baselines_by_document[dataset, name]

    def tested_runs(self, dataset: str) -> list[RunFolder]:
        """Return the runs behind a data set's rows. They all have the same test documents."""
        return [run for row in self.rows_by_dataset[dataset] for run in row.runs]

    def _choose_grid_point(self, cells: Sequence[CellResult]) -> ResultRow:
        """Return the grid point that did best in validation, or with a note the first if validation cannot tell."""
        points = [ResultRow(seeds) for seeds in group_by(cells, lambda result: grid_text(result.cell.grid)).values()]
        # A point with a seed missing must not win by the luck of its other seeds.
        most_runs = max(len(point.runs) for point in points)
        points = [point for point in points if len(point.runs) == most_runs]
        first = points[0]
        if len(points) == 1 or most_runs == 0:
            return first
        if (best := best_grid_point([point.runs for point in points])) is not None:
            return points[best]
        self.notes.append(
            f"{first.cell.dataset}, {first.cell.model}, {first.size_label} examples: validation cannot tell the grid "
            "points apart, so the first is shown."
        )
        return first

    def _add_outside_system(self, system: "OutsideSystem") -> None:
        """Score the system on each data set whose test documents it has in full. A score on a part would mislead."""
        shortfalls = []
        for dataset, baselines in self.baselines.items():
            runs = self.tested_runs(dataset)
            if not runs:
                continue
            test_rows = runs[0].read_predictions()
            if missing := system.missing_ids(test_rows):
                shortfalls.append(f"{len(missing):,} of the {len(test_rows):,} of {dataset} (such as {missing[0]})")
            else:
                rules = ScoringRules.from_signature(runs[0].test_scores["signature"])
                scores = system.score(test_rows, rules)
                baselines[system.name] = scores.summary()
                self._baselines_by_document[dataset, system.name] = scores.by_row()
        is_shown = any(system.name in baselines for baselines in self.baselines.values())
        if shortfalls and not is_shown:
            self.notes.append(
                f"{redact(system.path)} is not shown, since it lacks test documents: {'; '.join(shortfalls)}."
            )


def _in_table_order(folder: SweepFolder) -> list[Cell]:
    """Return the cells by data set and model as these were first given, and then by size, the whole set last."""
    datasets, models = list(folder.datasets), list(folder.models)
    return sorted(
        folder.cells.values(),
        key=lambda cell: (datasets.index(cell.dataset), models.index(cell.model), cell.examples is None, cell.examples),
    )


class OutsideSystem:
    """A file of predictions that were made elsewhere, as by a prompted LLM, to be scored on a run's test documents."""

    def __init__(self, argument: str, encoding: str) -> None:
        """Read a value of `--predictions`, which is NAME=FILE or just FILE."""
        name, equals, path = argument.partition("=")
        # A URL, or the name of an existing file, may have an equals sign of its own.
        has_name = equals and not storage.is_remote(name) and (storage.is_remote(path) or not storage.exists(argument))
        self.name = name if has_name else short_name(argument)
        self.path = path if has_name else argument
        self._by_document: dict[str, Any] = {}
        self._by_id: dict[str, Any] = {}
        for file in find_files([self.path]):
            for record in read_records(file.path, (*column_aliases("prediction"), "document", "id"), encoding=encoding):
                self._add_row(record.fields, format_location(record.file, record.line))

    def _add_row(self, fields: Mapping[str, Any], where: str) -> None:
        column = next((name for name in column_aliases("prediction") if name in fields), None)
        document = _without_whitespace(fields.get("document") or "")
        row_id = record_id(fields, ("id",))
        if column is None or not (document or row_id):
            raise GapsumError(f"{where} needs `prediction`, and `document` or `id` (found: {format_columns(fields)}).")
        prediction = fields[column]
        # An id may be no more than a row's number in some file, so a row that has its document is matched by that.
        if document:
            self._by_document.setdefault(document, prediction)
        elif self._by_id.setdefault(str(row_id), prediction) != prediction:
            raise GapsumError(f"{where}: an earlier row has the id '{row_id}' too, and another prediction.")

    def missing_ids(self, test_rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """Return the ids of the test rows for which the file has no prediction."""
        return [
            row["id"]
            for row in test_rows
            if _without_whitespace(row["document"]) not in self._by_document and row["id"] not in self._by_id
        ]

    def score(self, test_rows: Sequence[Mapping[str, Any]], rules: ScoringRules) -> Scores:
        """Return the scores of the file's predictions for the test rows, none of which may be missing."""
        rows = ({**row, "prediction": self._prediction_for(row)} for row in test_rows)
        return Scores((parse_prediction_row(row, f"Test document {row['id']}") for row in rows), rules)

    def _prediction_for(self, test_row: Mapping[str, Any]) -> Any:
        document = _without_whitespace(test_row["document"])
        return self._by_document[document] if document in self._by_document else self._by_id[test_row["id"]]


def _without_whitespace(text: object) -> str:
    return "".join(str(text).split())
