"""The table of ROUGE scores that `evaluate`, `finetune`, `sweep`, `report` and the model card all show.

Scores have the form that `evaluate --json` prints: a number for each metric, such as "rouge1" or "support", and under
"intervals" the two ends of each metric's 95% interval.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from finetune.display.tables import Table
from gapsum.text.rouge import ROUGE_TYPES

METRIC_TITLES = {kind: "ROUGE-" + kind.removeprefix("rouge") for kind in ROUGE_TYPES} | {"support": "Support"}
# The metrics that narrow tables show.
MAIN_METRICS = ("rouge1", "rouge2", "rougeL")


def format_score(scores: Mapping[str, Any], metric: str) -> str:
    """Return the score alone, as in "31.50"."""
    return f"{scores[metric]:.2f}"


def format_interval(scores: Mapping[str, Any], metric: str) -> str:
    """Return the interval alone, as in "30.10 to 32.90"."""
    low, high = scores["intervals"][metric]
    return f"{low:.2f} to {high:.2f}"


def format_score_with_interval(scores: Mapping[str, Any], metric: str) -> str:
    """Return both, as in "31.50 (30.10 to 32.90)"."""
    return f"{format_score(scores, metric)} ({format_interval(scores, metric)})"


@dataclass(frozen=True)
class ScoreRow:
    """One row of a `ScoreTable`, which is usually one system."""

    # The cells before the scores, which say whose they are.
    labels: Sequence[str]
    scores: Mapping[str, Any]
    # Makes the text of a cell from the scores and the column's metric.
    format_cell: Callable[[Mapping[str, Any], str], str] = format_score_with_interval
    # The cells after the scores, by the titles of their columns.
    extras: Mapping[str, str] = field(default_factory=dict)


class ScoreTable(Table):
    """A table whose columns are the rows' labels, then one for each metric, then any extra columns.

    A score that a row lacks is shown as "-", and an extra cell that it lacks is blank. Unless `right_aligned` says
    otherwise, all columns but the first are aligned to the right.
    """

    def __init__(
        self,
        label_titles: Sequence[str],
        rows: Iterable[ScoreRow],
        metrics: Sequence[str] = ROUGE_TYPES,
        extra_titles: Sequence[str] = (),
        right_aligned: range | None = None,
    ) -> None:
        header = [*label_titles, *(METRIC_TITLES[metric] for metric in metrics), *extra_titles]
        lines = []
        for row in rows:
            scores = [row.format_cell(row.scores, metric) if metric in row.scores else "-" for metric in metrics]
            extras = [row.extras.get(title, "") for title in extra_titles]
            lines.append([*row.labels, *scores, *extras])
        super().__init__(header, lines, range(1, len(header)) if right_aligned is None else right_aligned)

    @classmethod
    def of_systems(
        cls, title: str, systems: Mapping[str, Mapping[str, Any]], metrics: Iterable[str] = METRIC_TITLES
    ) -> Self:
        """Return a row of scores with intervals for each named system, in those `metrics` that any of them has."""
        rows = [ScoreRow([name], scores) for name, scores in systems.items()]
        return cls([title], rows, metrics_in(rows, metrics))


def metrics_in(rows: Sequence[ScoreRow], metrics: Iterable[str]) -> list[str]:
    """Return those of the metrics in which at least one row has a score."""
    return [metric for metric in metrics if any(metric in row.scores for row in rows)]
