"""Computes the PEGASUS paper's bar chart: each model's three ROUGE scores, relative to those of the first model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.evaluation.statistics import RESAMPLES, FloatArray
from finetune.reports.results import ResultRow, SweepScores
from finetune.reports.runs import paper_metrics, read_scores_by_document, scoring_key
from gapsum.runtime.batching import group_by
from gapsum.text.rouge import ROUGE_TYPES


@dataclass(frozen=True)
class Bar:
    """One model's relative score, with the ends of its 95% interval."""

    # The label of the bars that stand together: the data set and, if it has several groups, the number of examples.
    group: str
    model: str
    height: float
    low: float
    high: float


def comparison_bars(sweeps: Sequence[SweepScores]) -> list[Bar]:
    """Return bars for every data set and size at which several models were tested on the same documents."""
    tested_rows = [row for sweep in sweeps for row in sweep.rows if row.runs]
    bars = []
    for dataset, dataset_rows in group_by(tested_rows, lambda row: row.cell.dataset).items():
        groups = group_by(dataset_rows, lambda row: (row.size_label, scoring_key(row.runs[0])))
        for (size_label, _), rows in groups.items():
            has_each_model_once = len({row.cell.model for row in rows}) == len(rows)
            if len(rows) > 1 and has_each_model_once:
                bars += _bars_of_group(f"{dataset}, {size_label}" if len(groups) > 1 else dataset, rows)
    return bars


def _bars_of_group(group: str, rows: Sequence[ResultRow]) -> list[Bar]:
    """Return a bar for each row, or none if a run lacks its scores by document or the first model scores 0."""
    columns = [ROUGE_TYPES.index(metric) for metric in paper_metrics(rows[0].runs[0])]
    scores_by_model = []
    for row in rows:
        scores = read_scores_by_document(row.runs)
        if scores is None:
            return []
        scores_by_model.append(scores[..., columns])
    return [
        Bar(group, row.cell.model, height, low, high)
        for row, (height, low, high) in zip(rows, relative_scores(scores_by_model).tolist(), strict=True)
        if np.isfinite(height)
    ]


def relative_scores(models: Sequence[FloatArray]) -> FloatArray:
    """Return [models, 3]: the mean over the kinds of (score / the first model's score), and its 95% interval.

    Each model's scores are [seeds, documents, kinds]. A bootstrap resample draws the same documents for all models,
    and draws each model's seeds separately. A kind in which the first model scores 0 is left out, and so is a resample
    in which it does.
    """
    rng = np.random.default_rng(0)
    documents = models[0].shape[1]
    means = np.array([scores.mean(axis=(0, 1)) for scores in models])
    usable_kinds = means[0] > 0
    if not usable_kinds.any():
        return np.full((len(models), 3), np.nan)

    def relative_to_first(means: FloatArray) -> FloatArray:
        first = means[0, usable_kinds]
        return (means[:, usable_kinds] / np.where(first > 0, first, np.nan)).mean(axis=1)

    def resample_means() -> FloatArray:
        document_weights = np.bincount(rng.integers(documents, size=documents), minlength=documents) / documents
        resampled = []
        for scores in models:
            means_by_seed = document_weights @ scores
            seeds = rng.integers(len(scores), size=len(scores))
            resampled.append(means_by_seed[seeds].mean(axis=0))
        return np.array(resampled)

    resamples = [relative_to_first(resample_means()) for _ in range(RESAMPLES)]
    low, high = np.nanpercentile(resamples, [2.5, 97.5], axis=0)
    return np.column_stack([relative_to_first(means), low, high])
