"""Seeded orders, and the splits that a set lacks."""

from collections.abc import Mapping

import numpy as np

from finetune.data.rows import SPLITS
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.seeds import derived_seed
from gapsum.runtime.split_mix import random_numbers

_SPLIT_SEED = derived_seed("split")


def permutation(size: int, seed: int) -> np.ndarray:
    return np.argsort(random_numbers(size, seed))


def completed(given: Mapping[str, np.ndarray], sizes: Mapping[str, float]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The rows of each split, and the splits that were drawn from the training rows.

    A missing split takes its number or share in `sizes`. Otherwise that is a tenth, and at least one while another
    remains for training.
    """
    if own := [split for split in sizes if len(given[split])]:
        raise GapsumError(
            f"--{own[0]}-size is for a set without a {own[0]} split, and this has one. --{own[0]}-examples samples it."
        )
    splits = dict(given)
    drawn: list[str] = []
    missing = [split for split in reversed(SPLITS[1:]) if not len(given[split])]
    if missing:
        rest = given["train"][permutation(len(given["train"]), _SPLIT_SEED)]
        total = len(rest)
        for split in missing:
            size = sizes.get(split, max(1, (total + 5) // 10))
            count = max(1, round(size * total)) if 0 < size < 1 else int(size)
            if split in sizes and count >= len(rest) > 0:
                raise GapsumError(f"--{split}-size {size:g} leaves none of the {total:,} rows to train on.")
            if len(rest) > count > 0:
                splits[split], rest = np.sort(rest[:count]), rest[count:]
                drawn.insert(0, split)
        splits["train"] = np.sort(rest)
    return splits, drawn
