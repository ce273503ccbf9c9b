"""Works out what a sweep has shown on each data set: who leads at each size, and which differences are real."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from finetune.evaluation.statistics import TAIL
from finetune.reports.sweeps.choice import kept_winner
from finetune.reports.sweeps.differences import Difference, System, compare
from finetune.reports.sweeps.results import ResultRow, SweepScores
from finetune.reports.sweeps.sweep_folder import Cell
from gapsum.runtime.batching import group_by

# The verdict is about one score, which is the one whose interval the table shows.
METRIC = "rouge1"


@dataclass(frozen=True)
class Contest:
    """The models that were tested at one size."""

    leader: ResultRow
    # The leader's score minus each other model's, by that model's name and from the runner-up down.
    leads: dict[str, Difference]
    # The leader's score minus that of LEAD and of each outside system, by name.
    over_baselines: dict[str, Difference]

    @property
    def is_won(self) -> bool:
        """Return whether the leader is shown to beat every other model.

        Asking this of all rivals, with two-sided tests, allows for the leader having been picked by these scores.
        """
        return all(lead.is_real for lead in self.leads.values())

    @property
    def rival(self) -> str | None:
        """Return the best model that the leader is not shown to beat, or else the runner-up, if there is one."""
        unbeaten = [name for name, lead in self.leads.items() if not lead.is_real]
        return next(iter(unbeaten or self.leads), None)


@dataclass(frozen=True)
class Gain:
    """What one model gained from more examples."""

    fewer: ResultRow
    more: ResultRow
    difference: Difference


@dataclass(frozen=True)
class Findings:
    """What a sweep has shown on one data set."""

    dataset: str
    # The rows that were tested on the same documents and scored in the same way.
    rows: list[ResultRow]
    # One for each size at which a model was tested, from the smallest up.
    contests: list[Contest]
    # The steps along one model's curve.
    gains: list[Gain]
    # The folder DATASET/best, and the cell whose model it holds.
    kept: tuple[str, Cell] | None
    # The models with rows that are left out, because they were tested on other documents or scored in another way.
    incomparable: list[str]

    @property
    def best_row(self) -> ResultRow:
        """Return the row with the highest test score at any size. There must be a contest."""
        return max((contest.leader for contest in self.contests), key=lambda row: row.mean(METRIC))

    def has_highest_score(self, cell: Cell) -> bool:
        """Return whether no row has a higher test score than that of the cell's model and size."""
        best_cells = (row.cell for row in self.rows if row.mean(METRIC) >= self.best_row.mean(METRIC))
        return any((best.model, best.examples) == (cell.model, cell.examples) for best in best_cells)

    def differences(self) -> Iterator[tuple[str, str, Difference]]:
        """Yield every difference that was tested, after the names of its two systems."""
        for contest in self.contests:
            for name, difference in (*contest.leads.items(), *contest.over_baselines.items()):
                yield _row_name(contest.leader), name, difference
        for gain in self.gains:
            yield _row_name(gain.more), _row_name(gain.fewer), gain.difference


def _row_name(row: ResultRow) -> str:
    return f"{row.cell.model}, {row.labels_text}"


def sweep_findings(results: SweepScores) -> list[Findings]:
    """Return the findings of each data set."""
    return [_dataset_findings(results, dataset) for dataset in results.rows_by_dataset]


def _dataset_findings(results: SweepScores, dataset: str) -> Findings:
    rows, other_rows = results.comparable_rows(dataset)
    baselines = [System.of_baseline(results, dataset, name, [METRIC]) for name in results.baselines[dataset]]
    by_size = group_by(sorted(rows, key=lambda row: row.size_order), lambda row: row.size_label)
    return Findings(
        dataset=dataset,
        rows=rows,
        contests=[_contest(rows_of_size, baselines) for rows_of_size in by_size.values()],
        gains=_gains(rows),
        kept=kept_winner(results.folder, dataset),
        incomparable=list(dict.fromkeys(row.cell.model for row in other_rows)),
    )


def _contest(rows: Sequence[ResultRow], baselines: Sequence[System]) -> Contest:
    ranked = sorted(rows, key=lambda row: -row.mean(METRIC))
    leader, *others = (System.of_row(row, [METRIC]) for row in ranked)
    # Any of the models could have been the one to beat a baseline by luck, so they share the 5% (Bonferroni).
    shared_tail = min(TAIL, 2 * TAIL / len(rows))
    return Contest(
        leader=ranked[0],
        leads={other.name: compare(leader, other) for other in others},
        over_baselines={baseline.name: compare(leader, baseline, shared_tail) for baseline in baselines},
    )


def _gains(rows: Sequence[ResultRow]) -> list[Gain]:
    """Return the gains of the model with the highest score at any size, of those whose curves reach furthest.

    A step goes to ten times the examples if the sweep has that size, and otherwise to the next size.
    """
    by_model = group_by(sorted(rows, key=lambda row: row.size_order), lambda row: row.cell.model)
    # `all` may be as many examples as another size.
    curves = [{row.examples or 0: row for row in model_rows} for model_rows in by_model.values()]
    curves = [curve for curve in curves if len(curve) > 1]
    if not curves:
        return []
    curve = max(curves, key=lambda curve: (max(curve), max(row.mean(METRIC) for row in curve.values())))

    gains, size = [], min(curve)
    while larger_sizes := [other for other in curve if other > size]:
        next_size = 10 * size if 10 * size in larger_sizes else min(larger_sizes)
        fewer, more = curve[size], curve[next_size]
        gains.append(Gain(fewer, more, compare(System.of_row(more, [METRIC]), System.of_row(fewer, [METRIC]))))
        size = next_size
    return gains
