"""Cuts a stream into batches, or sorts it into groups."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")


def batched(items: Iterable[T], size_of: Callable[[T], int], size: float, most: float = math.inf) -> Iterator[list[T]]:
    """A batch ends with the item that brings it to `size`, or to `most` items. The next is not read before that."""
    batch: list[T] = []
    used = 0
    for item in items:
        batch.append(item)
        used += size_of(item)
        if used >= size or len(batch) >= most:
            yield batch
            batch, used = [], 0
    if batch:
        yield batch


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """In order of first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
