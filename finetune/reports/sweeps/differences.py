"""Tests the difference between two systems of a sweep, paired by document and by seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from finetune.evaluation.statistics import TAIL, FloatArray, margin_over_seeds_and_documents
from finetune.reports.runs import read_scores_by_document
from finetune.reports.sweeps.results import ResultRow, SweepScores
from gapsum.text.rouge import ROUGE_TYPES

# Scores that are closer than this look the same in a table.
_TIE = 0.005


@dataclass(frozen=True)
class System:
    """A row or a baseline of a sweep's table, with one test score: a kind of ROUGE, or the mean of several."""

    name: str
    score: float
    # The score as [runs, documents], or None if its files are gone.
    by_document: FloatArray | None
    # The seeds of the runs, in rising order. There are none if nothing was trained.
    seeds: tuple[int, ...] = ()

    @classmethod
    def of_row(cls, row: ResultRow, kinds: Sequence[str]) -> Self:
        """Return a row that has tested runs."""
        tested = sorted((seed for seed in row.seeds if seed.run.test_scores), key=lambda seed: seed.cell.seed or 0)
        by_document = read_scores_by_document(seed.run for seed in tested)
        return cls(
            name=row.cell.model,
            score=sum(row.mean(kind) for kind in kinds) / len(kinds),
            by_document=None if by_document is None else _mean_of_kinds(by_document, kinds),
            seeds=tuple(seed.cell.seed for seed in tested if seed.cell.seed is not None),
        )

    @classmethod
    def of_baseline(cls, results: SweepScores, dataset: str, name: str, kinds: Sequence[str]) -> Self:
        """Return LEAD or an outside system."""
        by_document = results.baseline_by_document(dataset, name)
        return cls(
            name=name,
            score=sum(results.baselines[dataset][name][kind] for kind in kinds) / len(kinds),
            by_document=None if by_document is None else _mean_of_kinds(by_document[None], kinds),
        )


def _mean_of_kinds(scores: FloatArray, kinds: Sequence[str]) -> FloatArray:
    return scores[..., [ROUGE_TYPES.index(kind) for kind in kinds]].mean(axis=-1)


@dataclass(frozen=True)
class Difference:
    """One system's score minus another's."""

    points: float
    # Half the width of the interval, or None if there are no scores by document to test.
    margin: float | None
    # Whether a trained system has a single seed, so that the margin lacks the noise of its training.
    lacks_seeds: bool

    @property
    def is_tie(self) -> bool:
        """Return whether the two scores look the same in a table."""
        return abs(self.points) < _TIE

    @property
    def is_real(self) -> bool:
        """Return whether the interval excludes 0."""
        return self.margin is not None and not self.is_tie and abs(self.points) > self.margin

    @property
    def interval(self) -> tuple[float, float] | None:
        """Return the two ends of the interval, if there is one."""
        return None if self.margin is None else (self.points - self.margin, self.points + self.margin)


def compare(first: System, second: System, tail: float = TAIL) -> Difference:
    """Return the first system's score minus the second's. Both must have been tested on the same documents."""
    ours, theirs = first.by_document, second.by_document
    margin = None
    if ours is not None and theirs is not None and ours.shape[1] == theirs.shape[1] > 1:
        # A seed draws the same examples for every model, and at a larger size it adds to those of a smaller one.
        terms = [ours - theirs] if first.seeds == second.seeds else [ours, -theirs]
        margin = margin_over_seeds_and_documents(terms, tail)
    return Difference(first.score - second.score, margin, lacks_seeds=1 in (len(first.seeds), len(second.seeds)))
