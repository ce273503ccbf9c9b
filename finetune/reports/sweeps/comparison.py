"""Computes the normalized bar chart, after the PEGASUS paper's: each model's ROUGE as a share of the best one's."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune.reports.runs import paper_metrics, scoring_key
from finetune.reports.sweeps.differences import System, compare
from finetune.reports.sweeps.results import ResultRow, SweepScores
from gapsum.runtime.batching import group_by


@dataclass(frozen=True)
class Bar:
    """One model's relative score at one size."""

    dataset: str
    # The number of examples, as in "10 labels".
    size: str
    model: str
    height: float
    # The 95% interval of the difference from the best bar, around this one. The best bar has none.
    interval: tuple[float, float] | None


def comparison_bars(sweeps: Sequence[SweepScores]) -> list[Bar]:
    """Return bars for every data set on which several models were tested at one size, and on the same documents."""
    tested_rows = [row for sweep in sweeps for row in sweep.rows if row.runs]
    bars = []
    for dataset, dataset_rows in group_by(tested_rows, lambda row: row.cell.dataset).items():
        by_test = group_by(dataset_rows, lambda row: scoring_key(row.runs[0]))
        contested = [rows for rows in map(_contested_rows, by_test.values()) if rows]
        for number, rows in enumerate(contested, 1):
            bars += _bars_of_test(f"{dataset}, test set {number}" if len(contested) > 1 else dataset, rows)
    return bars


def _contested_rows(rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Return, from the smallest size up, the rows of the sizes that have several models, each of them once."""
    by_size = group_by(sorted(rows, key=lambda row: row.size_order), lambda row: row.size_label)
    contests = [group for group in by_size.values() if len({row.cell.model for row in group}) == len(group) > 1]
    return [row for contest in contests for row in contest]


def _bars_of_test(dataset: str, rows: Sequence[ResultRow]) -> list[Bar]:
    """Return a bar for each row, or none if all score 0.

    All sizes share one divisor, which is the best score. So the bars rank as the scores do, and none is above 1.
    """
    kinds = paper_metrics(rows[0].runs[0])
    systems = [System.of_row(row, kinds) for row in rows]
    best = max(systems, key=lambda system: system.score)
    if best.score == 0:
        return []
    bars = []
    for row, system in zip(rows, systems, strict=True):
        ends = None if system is best else compare(system, best).interval
        interval = (1 + ends[0] / best.score, 1 + ends[1] / best.score) if ends else None
        bars.append(Bar(dataset, row.labels_text, row.cell.model, system.score / best.score, interval))
    return bars
