"""Cuts a stream into batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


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
