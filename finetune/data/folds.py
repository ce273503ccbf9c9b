"""Cross-validation: each row is tested once, by a model that has not seen it."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from finetune.data.dataset import Dataset, Labelled
from finetune.data.groups import Groups
from finetune.data.split import GIANT_GROUP_NOTE, GROUPS_NOTE, permutation
from gapsum.io import formats
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.seeds import derived_seed


def fold_numbers(dataset: Dataset, folds: int) -> list[int]:
    """Return the fold of each row, from 1. Copies and threads share a fold."""
    return _dealt(dataset.folder, dataset.split_rules, folds)[0]


def folded(dataset: Dataset, folds: int, fold: int | None) -> Dataset:
    """All rows of all splits. Without a `fold`, each is both trained on and, by the folds' models, tested."""
    rows = _all_rows(dataset.folder)
    numbers, warnings = _dealt(dataset.folder, dataset.split_rules, folds)
    train = [row for row, number in zip(rows, numbers, strict=True) if number != fold]
    test = [row for row, number in zip(rows, numbers, strict=True) if number == fold or not fold]
    counts = f"{dataset.name}: {len(rows):,} examples in {folds:,} folds."
    # What was said of the splits no longer holds, and is said once for all folds.
    notes = [note for note in dataset.notes[1:] if not note.startswith(("Warning:", GROUPS_NOTE))] + warnings
    notes = notes if (fold or 1) == 1 else []
    splits: dict[str, Sequence[Labelled]] = {"train": train, "validation": [], "test": test}
    return dataclasses.replace(dataset, splits=splits, notes=(counts, *notes), drawn=len(rows) - len(train))


def _all_rows(folder: str) -> list[Labelled]:
    from finetune.data.store import open_splits

    return sorted(itertools.chain(*open_splits(folder).values()), key=lambda row: row.row or 0)


@functools.lru_cache(maxsize=8)
def _dealt(folder: str, split_rules: int, folds: int) -> tuple[list[int], list[str]]:
    """Return the fold of each row of a prepared set, which never changes, and any warning."""
    rows = _all_rows(folder)
    if split_rules == formats.FIRST_SPLIT_RULES:
        keys = [hashlib.sha256("".join(row.document.lower().split()).encode()).digest() for row in rows]
        _require_enough(len(set(keys)), folds)
        numbers = dict(zip(sorted(set(keys)), itertools.cycle(range(1, folds + 1))))
        return [numbers[key] for key in keys], []
    groups, share = Groups.of(rows), math.ceil(len(rows) / folds)
    group_of = whole = groups.whole()
    if groups.is_giant(np.bincount(whole), share).any():
        group_of = groups.limited(share)
    _, group_numbers, sizes = np.unique(group_of, return_inverse=True, return_counts=True)
    _require_enough(len(sizes), folds)
    # The largest groups come first, and each joins the fold that has the fewest rows.
    fold_of_group, fold_sizes = np.zeros(len(sizes), int), np.zeros(folds, int)
    for group in sorted(permutation(len(sizes), derived_seed("folds")), key=lambda group: -sizes[group]):
        fold_of_group[group] = emptiest = fold_sizes.argmin()
        fold_sizes[emptiest] += sizes[group]
    return (fold_of_group[group_numbers] + 1).tolist(), [] if np.array_equal(group_of, whole) else [GIANT_GROUP_NOTE]


def _require_enough(groups: int, folds: int) -> None:
    if groups < folds:
        raise GapsumError(
            f"--folds is {folds:,}, but there are only {groups:,} different documents or threads. Give fewer folds."
        )
