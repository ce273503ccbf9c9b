"""Cuts a stream into batches, or sorts it into groups."""

import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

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


def fitting(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Batches of at most `size`. A larger item is a batch alone."""
    batch: list[T] = []
    used = 0
    for item in items:
        if batch and used + size_of(item) > size:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size_of(item)
    if batch:
        yield batch


def as_they_arrive(items: Iterable[T], most: int) -> Iterator[list[T]]:
    """Each batch is what has come in since the last, so no item waits for a later one."""
    arrived: queue.Queue[Any] = queue.Queue(most)
    end = StopIteration()

    def read() -> None:
        try:
            for item in items:
                arrived.put([item])
            arrived.put(end)
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    batch: list[T] = []
    while isinstance(entry := arrived.get(), list):
        batch += entry
        if arrived.empty() or len(batch) >= most:
            yield batch
            batch = []
    if batch:
        yield batch
    if entry is not end:
        raise entry


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """In order of first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
