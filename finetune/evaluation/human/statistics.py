"""Paired tests, intervals and agreement for judgements."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats


def mean_with_interval(values: Sequence[float]) -> dict[str, Any]:
    """mean ± t(0.975, n - 1) * s / √n"""
    mean, interval = float(np.mean(values)), None
    if len(values) > 1:
        half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
        interval = [mean - half, mean + half]
    return {"mean": mean, "interval": interval, "documents": len(values)}


def paired_t_test(ours: Mapping[str, float], theirs: Mapping[str, float]) -> dict[str, Any] | None:
    """Two-sided, over the documents that both have. Without any spread in the differences, t and p are None."""
    differences = np.array([ours[document] - theirs[document] for document in ours if document in theirs])
    if len(differences) < 2:
        return None
    result = {"difference": float(differences.mean()), "documents": len(differences), "t": None, "p": None}
    if np.ptp(differences) > 1e-9:
        t = float(differences.mean() / stats.sem(differences))
        result |= {"t": t, "p": float(2 * stats.t.sf(abs(t), len(differences) - 1))}
    return result


def krippendorff_alpha(units: Iterable[Sequence[float]]) -> float | None:
    """1 - observed / expected disagreement, by squared differences. A unit is all judgements of one thing."""
    judged = [unit for unit in units if len(unit) > 1]

    def disagreement(values: Sequence[float]) -> float:
        counts = Counter(values).items()
        return sum(m * n * (a - b) ** 2 for a, m in counts for b, n in counts) / (len(values) - 1)

    expected = disagreement([value for unit in judged for value in unit]) if judged else 0
    return 1 - math.fsum(map(disagreement, judged)) / expected if expected else None
