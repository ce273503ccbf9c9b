"""Chooses among a sweep's cells by their validation results, which with `--folds` are the cross-validated scores."""

import statistics
from collections.abc import Iterable, Sequence

from finetune.reports.sweeps.sweep_folder import Cell, SweepFolder
from finetune.training.winner.record import basis_of, mean_rouge, read_winner
from gapsum.training.run import RunFolder


def validation_score(run: RunFolder) -> float | None:
    """Return the mean of ROUGE-1, ROUGE-2 and ROUGE-L on the run's validation examples, or None if it has none."""
    return mean_rouge(run.validation_scores) if run.validation_scores else None


def have_comparable_scores(runs: Iterable[RunFolder]) -> bool:
    """Return whether all runs have a validation score, and those of one seed have it from the same documents."""
    bases: dict[int, str] = {}
    for run in runs:
        if not run.validation_scores:
            return False
        # With --cap-validation, the seed draws the documents.
        basis = f"{basis_of(run, run.validation_scores)}|{run.settings['cap_validation']}"
        if bases.setdefault(run.settings["seed"], basis) != basis:
            return False
    return True


def best_grid_point(points: Sequence[Sequence[RunFolder]]) -> int | None:
    """Return the index of the best grid point, given each point's finished runs, or None if validation cannot tell.

    The points share a data set, a model and a size. They are compared by their mean validation score. If a run lacks
    one, or all are equal, they are compared by the criterion that chose their checkpoints.
    """
    runs = [run for point in points for run in point]
    rankings = []
    if have_comparable_scores(runs):
        rankings.append([statistics.fmean(mean_rouge(run.validation_scores) for run in point) for point in points])
    selected_by = {run.settings.get("select_by") for run in runs}
    if len(selected_by) == 1 and all(run.best_criterion is not None for run in runs):
        rankings.append([-statistics.fmean(run.best_criterion or 0.0 for run in point) for point in points])
    return next((means.index(max(means)) for means in rankings if len(set(means)) > 1), None)


def kept_winner(folder: SweepFolder, dataset: str) -> tuple[str, Cell] | None:
    """Return the folder `DATASET/best` and the cell that its model came from.

    The result is None if the sweep has kept no winner for this label, or if the winner's cell has left the sweep.
    """
    path = folder.winner_of(dataset)
    winner = read_winner(path)
    return (path, folder.cells[winner.cell]) if winner and winner.cell in folder.cells else None
