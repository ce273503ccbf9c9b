"""Seeded orders, and the splits that a set lacks."""

from collections.abc import Mapping

import numpy as np

from finetune.data.rows import SPLITS
from gapsum.runtime.seeds import derived_seed
from gapsum.runtime.split_mix import random_numbers

_SPLIT_SEED = derived_seed("split")


def permutation(size: int, seed: int) -> np.ndarray:
    return np.argsort(random_numbers(size, seed))


def completed(given: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The rows of each split, and the splits that were drawn from the training rows.

    A missing split takes a tenth of them, and at least one while another remains for training.
    """
    splits = dict(given)
    drawn: list[str] = []
    missing = [split for split in reversed(SPLITS[1:]) if not len(given[split])]
    if missing:
        rest = given["train"][permutation(len(given["train"]), _SPLIT_SEED)]
        count = max(1, (len(rest) + 5) // 10)
        for split in missing:
            if len(rest) > count:
                splits[split], rest = np.sort(rest[:count]), rest[count:]
                drawn.insert(0, split)
        splits["train"] = np.sort(rest)
    return splits, drawn
