"""Reads what a sweep's winner is chosen by: a run's validation ROUGE, and the record in the winner's folder."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from finetune.evaluation.scoring import ScoringRules
from gapsum.io import formats, storage
from gapsum.io.models.model_source import WINNER_FILE, WINNER_FOLDER
from gapsum.training.run import RunFolder

# The validation score is the mean of these, which are the first columns of a `rouge.npy`.
SCORED_ROUGE = ("rouge1", "rouge2", "rougeL")


@dataclass(frozen=True)
class Contender:
    """A finished cell's result on the validation documents that all cells of its data set share."""

    # The cell's folder inside the sweep's.
    cell: str
    score: float
    # Scores compare only if this is equal. It names the documents and the rules of scoring.
    basis: str

    @classmethod
    def of(cls, cell: str, run: RunFolder) -> "Contender | None":
        """Return the result of a cell's run, or None if it is unfinished or has no validation ROUGE."""
        scores = run.comparison_scores
        return cls(cell, mean_rouge(scores), basis_of(run, scores)) if scores else None

    @property
    def rank(self) -> tuple[float, str]:
        """Return a key that is lowest for the best. The name settles a tie, so that no order of finishing matters."""
        return -self.score, self.cell


def mean_rouge(scores: Mapping[str, Any]) -> float:
    """Return the mean of ROUGE-1, ROUGE-2 and ROUGE-L in a `scores.json`."""
    return statistics.fmean(scores[kind] for kind in SCORED_ROUGE)


def basis_of(run: RunFolder, scores: Mapping[str, Any]) -> str:
    """Return a text that is equal for samples of one size from one validation split that were scored in one way."""
    rules = ScoringRules.from_signature(scores["signature"])  # The whole signature depends on the predictions too.
    kind = "limited-recall" if rules.limited_recall else "f1"
    basis = f"{run.identity.get('dataset_fingerprint')}|documents:{scores['count']}|{rules.language}|{kind}"
    return f"{basis}|folds:{folds}" if (folds := run.settings.get("folds")) else basis


def winner_folder(dataset_folder: str, model_labels: Iterable[str]) -> str:
    """Return the folder of a data set's winner. If a model's cells are in `best`, it has a name that no label has."""
    is_taken = WINNER_FOLDER in (label.casefold() for label in model_labels)
    return storage.join(dataset_folder, f"{WINNER_FOLDER}+" if is_taken else WINNER_FOLDER)


def read_winner(folder: str) -> Contender | None:
    """Return the result of the model in a winner's folder, or None if there is none."""
    path = storage.join(folder, WINNER_FILE)
    return formats.CONTENDER.load(Contender, formats.WINNER.read(path)) if storage.exists(path) else None
