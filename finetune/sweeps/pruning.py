"""Decides which grid points get further seeds. After each seed, the points that trail the leader clearly are dropped.

The decision follows from the finished cells' validation scores alone, so every start of the sweep arrives at the same.
"""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cluster.jobs.pruning import reason_for_pruning, set_pruned
from finetune.evaluation.statistics import FloatArray
from finetune.reports.sweeps.choice import have_comparable_scores
from finetune.reports.sweeps.sweep_folder import grid_text
from finetune.sweeps.cells import PlannedCell
from finetune.sweeps.settings import SweepSettings
from finetune.training.winner.record import SCORED_ROUGE
from gapsum.io import storage
from gapsum.runtime.batching import group_by
from gapsum.training.run import RunFolder

# One seed cannot show how much seeds differ. A score's standard deviation over seeds is assumed to be this share of it.
_ASSUMED_SEED_NOISE = 0.03


@dataclass
class Pruning:
    """What is decided about the cells that have not begun, by their names. A cell that is in neither field runs."""

    # The reason why each of these cells does not run.
    pruned: dict[str, str] = field(default_factory=dict)
    # For each cell that is not decided yet, the number of seeds that must end first.
    undecided: dict[str, int] = field(default_factory=dict)

    def mark(self, cells: Sequence[PlannedCell]) -> None:
        """Tell the executors which of these cells to skip."""
        for planned in cells:
            folder, reason = planned.values["out"], self.pruned.get(planned.cell.name)
            if reason_for_pruning(folder) != reason:
                set_pruned(folder, reason)


def decide_pruning(cells: Sequence[PlannedCell], settings: SweepSettings, ended_seeds: int = 0) -> Pruning:
    """Return what validation has decided so far. The cells of the first `ended_seeds` seeds are not waited for."""
    pruning = Pruning()
    if not (settings.prune and settings.grid and settings._validates):
        return pruning
    trained = (planned for planned in cells if planned.cell.seed is not None)
    for grid in group_by(trained, lambda each: (each.cell.dataset, each.cell.model, each.cell.examples)).values():
        _race(group_by(grid, lambda planned: grid_text(planned.cell.grid)), ended_seeds, pruning)
    return pruning


def _race(points: Mapping[str, Sequence[PlannedCell]], ended_seeds: int, pruning: Pruning) -> None:
    """Add to `pruning` the cells of one data set, model and size. A point's cells are in the order of the seeds."""
    runs = {point: [RunFolder(planned.values["out"]) for planned in cells] for point, cells in points.items()}

    def not_begun(point: str, first_seed: int) -> dict[str, int]:
        seeds = range(first_seed, len(points[point]))
        return {points[point][seed].cell.name: seed for seed in seeds if not runs[point][seed].has_begun}

    alive = [point for point in points if not any(run.has_diverged for run in runs[point])]
    if not alive:
        return
    for point in points.keys() - alive:
        pruning.pruned |= dict.fromkeys(not_begun(point, 1), "Its grid point diverged with another seed.")
    if not have_comparable_scores(run for point in alive for run in runs[point] if run.is_finished):
        return

    for seeds in range(1, len(points[alive[0]])):
        if len(alive) == 1:
            return
        ready = [point for point in alive if all(run.is_finished for run in runs[point][:seeds])]
        if ready != alive and seeds > ended_seeds:
            for point in alive:
                pruning.undecided |= not_begun(point, seeds)
            return
        scores = {point: np.stack([_scores_by_document(run) for run in runs[point][:seeds]]) for point in ready}
        for point, reason in ruled_out(scores).items():
            pruning.pruned |= dict.fromkeys(not_begun(point, seeds), reason)
            alive.remove(point)


def ruled_out(scores: Mapping[str, FloatArray]) -> dict[str, str]:
    """Return the points that trail the leader by more than one standard error, each with a sentence that says so.

    A point's scores have the shape [seeds, documents].
    """
    reasons = {}
    leader = max(scores, key=lambda point: scores[point].mean(), default="")
    for point in scores:
        gaps = scores[leader] - scores[point]
        error = _standard_error(gaps, scores[leader].mean())
        if gaps.mean() > error:
            reasons[point] = (
                f"After {len(gaps)} seed(s), its grid point trails {leader} on validation by {gaps.mean():.2f}, "
                f"with a standard error of {error:.2f}."
            )
    return reasons


def _standard_error(gaps: FloatArray, leading_score: float) -> float:
    """Return the standard error of the mean of paired gaps [seeds, documents], over both documents and seeds."""
    seeds, documents = gaps.shape
    if documents < 2:
        return math.inf
    document_variance = gaps.mean(axis=0).var(ddof=1)
    # The assumed variance, which is that of a difference of two scores, weighs as much as one further seed.
    assumed_variance = 2 * (_ASSUMED_SEED_NOISE * leading_score) ** 2
    squared_deviations = seeds * gaps.mean(axis=1).var()
    seed_variance = (assumed_variance + squared_deviations) / seeds
    return math.sqrt(document_variance / documents + seed_variance / seeds)


def _scores_by_document(run: RunFolder) -> FloatArray:
    rouge = np.load(io.BytesIO(storage.read_bytes(storage.join(run.validation_results, "rouge.npy"))))
    return rouge[:, : len(SCORED_ROUGE)].astype(float).mean(axis=1)
