"""Cuts a stream into batches, or sorts it into groups."""

import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")


def batches_of_at_least(
    items: Iterable[T], size_of: Callable[[T], int], target_size: float, max_items: float = math.inf
) -> Iterator[list[T]]:
    """Yield batches that end with the item that brings them to at least `target_size`, or to `max_items` items.

    A batch is yielded before the next item is read.
    """
    batch: list[T] = []
    batch_size = 0
    for item in items:
        batch.append(item)
        batch_size += size_of(item)
        if batch_size >= target_size or len(batch) >= max_items:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch


def batches_of_at_most(items: Iterable[T], size_of: Callable[[T], int], max_size: int) -> Iterator[list[T]]:
    """Yield batches whose items' sizes add up to at most `max_size`. A larger item is a batch of its own."""
    batch: list[T] = []
    batch_size = 0
    for item in items:
        if batch and batch_size + size_of(item) > max_size:
            yield batch
            batch, batch_size = [], 0
        batch.append(item)
        batch_size += size_of(item)
    if batch:
        yield batch


def batches_on_arrival(items: Iterable[T], max_items: int) -> Iterator[list[T]]:
    """Yield batches of the items that have arrived since the last batch, so that no item waits for a later one.

    A thread reads the items. If it fails, its error is raised here after the items that came before it.
    """
    # An entry is a list of one item, or else the exception that ends the stream.
    arrived: queue.Queue[list[T] | BaseException] = queue.Queue(max_items)
    end_of_items = StopIteration()

    def read() -> None:
        try:
            for item in items:
                arrived.put([item])
            arrived.put(end_of_items)
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    batch: list[T] = []
    while True:
        entry = arrived.get()
        if isinstance(entry, BaseException):
            break
        batch += entry
        if arrived.empty() or len(batch) >= max_items:
            yield batch
            batch = []
    if batch:
        yield batch
    if entry is not end_of_items:
        raise entry


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the items of each key, with the keys in the order of their first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
