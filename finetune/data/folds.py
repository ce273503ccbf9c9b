"""Cross-validation: each row is tested once, by a model that has not seen it."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence

from finetune.data.dataset import Dataset, Labelled
from gapsum.runtime.errors import GapsumError


def fold_numbers(rows: Sequence[Labelled], folds: int) -> list[int]:
    """From 1, for each row. Copies of a document share a fold, or one would be trained on and the other tested."""
    keys = [hashlib.sha256("".join(row.document.lower().split()).encode()).digest() for row in rows]
    if len(documents := sorted(set(keys))) < folds:
        raise GapsumError(f"--folds is {folds:,}, but there are only {len(documents):,} different documents.")
    numbers = dict(zip(documents, itertools.cycle(range(1, folds + 1))))
    return [numbers[key] for key in keys]


def folded(dataset: Dataset, folds: int, fold: int | None) -> Dataset:
    """All rows of all splits. Without a `fold`, each is both trained on and, by the folds' models, tested."""
    rows = sorted(itertools.chain(*dataset.splits.values()), key=lambda row: row.row or 0)
    numbers = fold_numbers(rows, folds)
    train = [row for row, number in zip(rows, numbers, strict=True) if number != fold]
    test = [row for row, number in zip(rows, numbers, strict=True) if number == fold or not fold]
    counts = f"{dataset.name}: {len(rows):,} examples in {folds:,} folds."
    # What was said of the splits no longer holds, and is said once for all folds.
    notes = [note for note in dataset.notes[1:] if not note.startswith("Warning:")] if (fold or 1) == 1 else []
    splits: dict[str, Sequence[Labelled]] = {"train": train, "validation": [], "test": test}
    return dataclasses.replace(dataset, splits=splits, notes=(counts, *notes), drawn=len(rows) - len(train))
