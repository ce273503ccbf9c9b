"""Seeded orders, and the splits that a set lacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from finetune.data.groups import Groups
from finetune.data.rows import SPLITS
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.seeds import derived_seed
from gapsum.runtime.split_mix import random_numbers

_SPLIT_SEED = derived_seed("split")
# A group of more rows than this, and than a tenth of a split, is drawn only when the smaller ones run out.
_SMALL_GROUP = 10

GROUPS_NOTE = "Copies and threads stay on one side"
GIANT_GROUP_NOTE = (
    "Warning: too many rows share one summary or one text to keep them all on one side, so they are divided. "
    "Exact copies and the smaller threads stay together."
)


@dataclass(frozen=True)
class Division:
    """The row numbers of each split."""

    rows: dict[str, np.ndarray]
    drawn: list[str]  # The splits that were taken from the training rows.
    notes: list[str]


def permutation(size: int, seed: int) -> np.ndarray:
    return np.argsort(random_numbers(size, seed))


def completed(
    given: Mapping[str, np.ndarray], sizes: Mapping[str, float], find_groups: Callable[[], Groups]
) -> Division:
    """Draw the missing splits from the training rows, in whole groups."""
    if not (quotas := _quotas(given, sizes)):
        return Division(dict(given), [], [])
    train, groups, notes = given["train"], find_groups(), []
    share, held_out = max(quotas.values()), sum(quotas.values())

    def rows_to_draw_from(group_of: np.ndarray) -> int:
        """Giant groups stay in training. Beside them, it is to keep as many other rows as it gives away."""
        group_sizes = np.bincount(group_of[train])
        is_giant = groups.is_giant(group_sizes, share)
        return int(group_sizes[~is_giant].sum()) // 2 if is_giant.any() else len(train)

    group_of = whole = groups.whole()
    if rows_to_draw_from(whole) < held_out:
        group_of = groups.limited(share)
        notes += [] if np.array_equal(group_of, whole) else [GIANT_GROUP_NOTE]
    scale = min(rows_to_draw_from(group_of) / held_out, 1)

    splits, drawn = dict(given), list[str]()
    rest = train[permutation(len(train), _SPLIT_SEED)]
    given_held_out = group_of[np.concatenate([given["validation"], given["test"]])]
    for split, quota in quotas.items():
        unrelated = rest[~np.isin(group_of[rest], given_held_out)]  # To the split that was given, if one was.
        chosen = _chosen_groups(unrelated if len(unrelated) > quota else rest, group_of, max(int(quota * scale), 1))
        is_chosen = np.isin(group_of[rest], chosen)
        splits[split], rest = np.sort(rest[is_chosen]), rest[~is_chosen]
        if chosen:
            drawn.insert(0, split)
        if (count := len(splits[split])) != quota:
            notes.append(f"Warning: to keep copies and threads whole, {split} has {count:,} rows and not {quota:,}.")
    splits["train"] = np.sort(rest)
    group_sizes = np.bincount(group_of[train])
    if len(shared := group_sizes[group_sizes > 1]):
        notes.insert(
            0,
            f"{GROUPS_NOTE}: {shared.sum():,} rows in {len(shared):,} group(s), "
            f"of which the largest has {shared.max():,}.",
        )
    return Division(splits, drawn, notes)


def _quotas(given: Mapping[str, np.ndarray], sizes: Mapping[str, float]) -> dict[str, int]:
    """The number of rows for each missing split.

    That is its number or share in `sizes`. Otherwise it is a tenth, and at least one while another remains for
    training.
    """
    if own := [split for split in sizes if len(given[split])]:
        raise GapsumError(
            f"--{own[0]}-size is for a set without a {own[0]} split, and this has one. --{own[0]}-examples samples it."
        )
    quotas: dict[str, int] = {}
    total = left = len(given["train"])
    for split in (split for split in reversed(SPLITS[1:]) if not len(given[split])):
        size = sizes.get(split, max(1, (total + 5) // 10))
        count = max(1, round(size * total)) if 0 < size < 1 else int(size)
        if split in sizes and count >= left > 0:
            raise GapsumError(f"--{split}-size {size:g} leaves none of the {total:,} rows to train on.")
        if left > count > 0:
            quotas[split] = count
            left -= count
    return quotas


def _chosen_groups(shuffled: np.ndarray, group_of: np.ndarray, quota: int) -> list[int]:
    """Choose groups of the `shuffled` rows that have about `quota` rows in all, and leave at least one group."""
    # A group takes the place of its lowest row. That of its first in the shuffle would favour the large ones.
    by_row = np.argsort(shuffled)
    names, lowest, sizes = np.unique(group_of[shuffled[by_row]], return_index=True, return_counts=True)
    is_large = sizes > max(_SMALL_GROUP, quota // 10)
    order = np.lexsort((by_row[lowest], is_large))
    size_of = dict(zip(names[order].tolist(), sizes[order].tolist(), strict=True))
    chosen, count = list[int](), 0
    for group, size in list(size_of.items()):
        if count + size <= quota and len(size_of) > 1:
            chosen.append(group)
            count += size_of.pop(group)
    # No other group fits. The smallest is taken if the quota is then exceeded by a lower factor than it is missed.
    smallest = min(size_of, key=size_of.__getitem__)
    if len(size_of) > 1 and count * (count + size_of[smallest]) < quota**2:
        chosen.append(smallest)
    return chosen
