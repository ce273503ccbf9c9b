"""Gathers a sweep's cells into rows with mean and spread."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.evaluation.statistics import bootstrap_intervals
from finetune.reports.outside import OutsideSystem
from finetune.reports.run import SCORES, Run, lead_of
from finetune.reports.sweep_folder import Cell, SweepFolder, grid_text
from gapsum.runtime.batching import grouped
from gapsum.runtime.credentials import redacted

REPORT_MARK = b"<title>gapsum: "


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    run: Run
    failure: str | None

    @property
    def status(self) -> str:
        return "finished" if self.run.scores else "failed" if self.failure is not None else "unfinished"


@dataclass(frozen=True)
class ResultRow:
    """One data set, model, size and grid point, over its seeds."""

    outcomes: Sequence[Outcome]

    @property
    def cell(self) -> Cell:
        return self.outcomes[0].cell

    @property
    def runs(self) -> list[Run]:
        """The finished ones."""
        return [outcome.run for outcome in self.outcomes if outcome.run.scores]

    @property
    def examples(self) -> int | None:
        """None for the whole training set while no run has counted it."""
        counts = (outcome.run.dataset.get("train_examples") for outcome in self.outcomes if outcome.run.dataset)
        return next(counts, None) if self.cell.examples is None else self.cell.examples

    @property
    def size(self) -> str:
        if self.cell.examples is not None:
            return f"{self.examples:,}"
        return "all" if self.examples is None else f"all {self.examples:,}"

    @property
    def criterion(self) -> float | None:
        """The mean of what each seed's best checkpoint reached in validation. Lower is better."""
        criteria = [run.best["criterion"] for run in self.runs if run.best]
        return statistics.fmean(criteria) if criteria and len(criteria) == len(self.runs) else None

    def mean(self, score: str) -> float:
        return statistics.fmean(run.scores[score] for run in self.runs)

    def analysed(self, measure: str) -> float | None:
        """The mean over the seeds, if all have it."""
        values = [run.scores["analyses"]["predictions"].get(measure) for run in self.runs]
        return statistics.fmean(values) if values and None not in values else None

    def intervals(self) -> dict[str, list[float]]:
        """Of the means over the seeds, by resampling the documents."""
        by_document = [run.scores_by_document() for run in self.runs]
        if len(by_document) == 1 or any(scores is None for scores in by_document):
            return dict(self.runs[0].scores["intervals"])
        return dict(zip(SCORES, bootstrap_intervals(np.mean(by_document, axis=0), 0).tolist(), strict=True))

    def spread(self, score: str) -> float | None:
        """The sample standard deviation over the seeds, √(Σ(x - mean)² / (n - 1))."""
        return statistics.stdev(run.scores[score] for run in self.runs) if len(self.runs) > 1 else None


class Results:
    """A sweep as it stands. `rows` has the chosen grid point for each data set, model and size."""

    def __init__(self, folder: SweepFolder, predictions: Sequence[str] = ()) -> None:
        self.folder = folder
        datasets, models = list(folder.datasets), list(folder.models)
        cells = sorted(
            folder.cells.values(),
            key=lambda c: (datasets.index(c.dataset), models.index(c.model), c.examples is None, c.examples),
        )
        self.outcomes = [Outcome(cell, Run(folder.folder_of(cell)), folder.failures.get(cell.name)) for cell in cells]
        self.runs = {outcome.cell.name: outcome.run for outcome in self.outcomes}
        self.notes: list[str] = []
        sizes = grouped(self.outcomes, lambda o: (o.cell.dataset, o.cell.model, o.cell.examples))
        self.rows = [self._chosen(outcomes) for outcomes in sizes.values()]
        self.datasets = grouped(self.rows, lambda row: row.cell.dataset)
        # By data set, the scores of the systems that were not trained here.
        self.others = {
            dataset: dict(filter(None, [lead_of(run for row in rows for run in row.runs)]))
            for dataset, rows in self.datasets.items()
        }
        for given in predictions:
            self._add(OutsideSystem(given))

    def _add(self, system: OutsideSystem) -> None:
        """To each data set whose test documents it has. A score on only some of them would not compare."""
        gaps = []
        for dataset, rows in self.datasets.items():
            if run := next((run for row in rows for run in row.runs), None):
                tests = run.predictions(None)
                if lacking := system.lacking(tests):
                    gaps.append(f"{len(lacking):,} of the {len(tests):,} of {dataset} (such as {lacking[0]})")
                else:
                    self.others[dataset][system.name] = system.scores(tests, run.rules)
        if gaps and not any(system.name in systems for systems in self.others.values()):
            self.notes.append(
                f"{redacted(system.path)} is not shown, since it lacks test documents: {'; '.join(gaps)}."
            )

    def _chosen(self, outcomes: Sequence[Outcome]) -> ResultRow:
        points = [
            ResultRow(seeds) for seeds in grouped(outcomes, lambda outcome: grid_text(outcome.cell.grid)).values()
        ]
        # A point that has lost a seed must not win by the luck of the others.
        most = max(len(point.runs) for point in points)
        points = [point for point in points if len(point.runs) == most]
        if len(points) == 1 or not most:
            return points[0]
        criteria = [point.criterion for point in points if point.criterion is not None]
        measures = {run.settings.get("select_by") for point in points for run in point.runs}
        if len(criteria) == len(points) and len(set(criteria)) > 1 and len(measures) == 1:
            return points[criteria.index(min(criteria))]
        first = points[0]
        self.notes.append(
            f"{first.cell.dataset}, {first.cell.model}, {first.size} examples: validation cannot tell the grid points "
            "apart, so the first is shown."
        )
        return first


def by_name(subjects: Sequence[Run | Results]) -> dict[str, Run | Results]:
    """A name is the path without the folders that all share."""
    parts = [redacted(it.path if isinstance(it, Run) else it.folder.path).split("/") for it in subjects]
    levels = zip(*(folders for *folders, _ in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return {"/".join(path[shared:]): subject for path, subject in zip(parts, subjects, strict=True)}
