"""The paper's bar chart: each model's three ROUGE scores, relative to those of the first model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from finetune.evaluation.statistics import RESAMPLES, Floats
from finetune.reports.results import ResultRow, Results
from finetune.reports.run import SCORES
from gapsum.runtime.batching import grouped


@dataclass(frozen=True)
class Bar:
    group: str  # The data set, and the number of examples.
    model: str
    height: float
    low: float
    high: float


def bars_of(sweeps: Sequence[Results]) -> list[Bar]:
    """For every data set and size at which several models were tested on the same documents."""
    rows = [row for results in sweeps for row in results.rows if row.runs]
    groups = grouped(rows, lambda row: (row.cell.dataset, row.size, row.runs[0].test_identity))
    sizes = grouped(groups, lambda key: key[0])
    return [
        bar
        for (dataset, size, _), members in groups.items()
        if 1 < len(members) == len({row.cell.model for row in members})
        for bar in _bars(dataset + (f", {size}" if len(sizes[dataset]) > 1 else ""), members)
    ]


def _bars(group: str, rows: Sequence[ResultRow]) -> Iterator[Bar]:
    known = rows[0].runs[0].known
    columns = [list(SCORES).index(name) for name in ("rouge1", "rouge2", known.third_score if known else "rougeL")]
    by_row = [[run.scores_by_document() for run in row.runs] for row in rows]
    if any(scores is None for seeds in by_row for scores in seeds):
        return
    relative = relative_scores([np.stack(seeds)[..., columns] for seeds in by_row])
    for row, (height, low, high) in zip(rows, relative.tolist(), strict=True):
        if np.isfinite(height):
            yield Bar(group, row.cell.model, height, low, high)


def relative_scores(models: Sequence[Floats]) -> Floats:
    """[models, 3]: mean over the kinds of (score / the first model's score), and its 95% bootstrap interval.

    Each model's scores are [seeds, documents, kinds]. A resample draws the same documents for all models, and for each
    its own seeds. A kind in which the first model scores 0 is left out, and so is a resample in which it does.
    """
    rng, documents = np.random.default_rng(0), models[0].shape[1]

    means = np.array([scores.mean((0, 1)) for scores in models])
    if not (usable := means[0] > 0).any():
        return np.full((len(models), 3), np.nan)

    def heights(means: Floats) -> Floats:
        first = means[0, usable]
        return (means[:, usable] / np.where(first > 0, first, np.nan)).mean(1)

    def resampled() -> Floats:
        weights = np.bincount(rng.integers(documents, size=documents), minlength=documents) / documents
        return np.array([(weights @ scores)[rng.integers(len(scores), size=len(scores))].mean(0) for scores in models])

    drawn = [heights(resampled()) for _ in range(RESAMPLES)]
    return np.column_stack([heights(means), *np.nanpercentile(drawn, [2.5, 97.5], axis=0)])
