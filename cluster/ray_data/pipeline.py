"""Reads sources into batches on a few Ray actors, and works on the batches on many.

The batches go from reader to worker through Ray's object store, never through this process, and only a bounded number
exist at a time. Readers reserve no CPU: they mostly wait for room, and so cannot keep a worker from starting.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from cluster.ray_data.session import cluster_gpus, ray_session
from cluster.ray_data.stalls import StallWatch
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.machine import usable_cpus

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_WORKERS_PER_READER = 4
_END = object()


@contextlib.contextmanager
def ray_pipeline(
    make_worker: Callable[[], Callable[[Batch], Result]],
    *,
    workers: int | None,
    address: str | None,
    batch_bytes: int,
    expected_batches: int = 1,
    max_readers: int | None = None,
    stall_minutes: float | None = None,
    gpus: int | None = None,
    read_in_driver: bool = False,
) -> Iterator[Callable[[Sequence[Iterable[Batch]]], Iterator[Result]]]:
    """Yield a function that runs all batches of some sources through the workers, and yields results as they come.

    A source is iterated inside a reader, and must give the same batches each time: after a death it is read again up
    to the place reached. A worker may get a batch twice. `batch_bytes` sizes a private Ray's object store.
    Workers for `expected_batches` start at once, beside the readers; any others start when a batch finds none.

    With `gpus`, which a private Ray is given, each worker takes a GPU if Ray has any. With `read_in_driver`, sources
    are read once, in this process: for work that takes far longer than the reading.
    """
    private_cpus = workers or gpus or usable_cpus()
    store_bytes = 2 * _max_batches_in_flight(private_cpus) * batch_bytes
    with ray_session(address, cpus=private_cpus, gpus=gpus or 0, store_bytes=store_bytes) as cpu_count:
        gpu_count = 0 if gpus is None else cluster_gpus()
        if not workers:
            workers = gpu_count if gpu_count else cpu_count
        readers = 0 if read_in_driver else _reader_count(workers)
        if max_readers:
            readers = min(readers, max_readers)
        pipeline = _Pipeline(
            make_worker,
            workers=workers,
            gpus_per_worker=1 if gpu_count else 0,
            readers=readers,
            initial_workers=expected_batches,
            watch=StallWatch(stall_minutes),
        )
        with contextlib.closing(pipeline):
            yield pipeline.run


def _reader_count(workers: int) -> int:
    return math.ceil(workers / _WORKERS_PER_READER)


def _max_batches_in_flight(workers: int) -> int:
    """Return how many batches may exist at once: one for each worker, and two for each reader."""
    return workers + 2 * _reader_count(workers)


class SourceReader:
    """Returns the batches of a source by their position. If they are asked for in order, the source is read once."""

    def __init__(self) -> None:
        self._next_position: tuple[int, int] | None = None
        self._batches: Iterator[Any] = iter(())

    def __call__(self, source_id: int, source: Iterable[Any], position: int) -> tuple[bool, Any]:
        """Return whether the source has a batch at `position`, and that batch."""
        if self._next_position != (source_id, position):
            self._batches = itertools.islice(source, position, None)
        self._next_position = None  # If the source raises, the next call must start it again.
        batch = next(self._batches, _END)
        self._next_position = (source_id, position + 1)
        return (False, None) if batch is _END else (True, batch)


class _LocalReader:
    """Reads in this process, in place of a pool of one reader. It never dies, so each batch is read once."""

    def __init__(self) -> None:
        self._read = SourceReader()

    async def call(self, *arguments: Any, returns: int) -> tuple[bool, Any]:
        """Return whether the source has the batch that the arguments name, and that batch."""
        return await asyncio.to_thread(self._read, *arguments)

    def close(self) -> None:
        """Do nothing, since there is no actor to kill."""


class _Pipeline:
    """Moves batches from the readers to the workers, in an event loop.

    The loop has a thread of its own, so that the caller may have a loop too, and signals reach the caller.
    """

    def __init__(
        self,
        make_worker: Callable[[], Callable[[Any], Any]],
        workers: int,
        gpus_per_worker: int,
        readers: int,
        initial_workers: int,
        watch: StallWatch,
    ) -> None:
        from cluster.ray_data.pool import ActorPool

        self._initial_workers = max(initial_workers, 1)
        self._workers = ActorPool("worker", make_worker, watch, size=workers, cpus=1, gpus=gpus_per_worker)
        self._readers: list[Any] = [ActorPool("reader", SourceReader, watch, size=1, cpus=0) for _ in range(readers)]
        if not self._readers:
            self._readers = [_LocalReader()]
        self._free_slots = asyncio.Semaphore(_max_batches_in_flight(workers))
        self._source_ids = itertools.count()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, sources: Sequence[Iterable[Any]]) -> Iterator[Any]:
        """Yield the result of each batch of the sources, in the order in which they finish."""
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        running = asyncio.run_coroutine_threadsafe(self._run(iter(sources), results.put), self._loop)
        running.add_done_callback(lambda _: results.put(_END))
        while True:
            # A signal that the system hands to one of Ray's threads would not end an endless wait.
            with contextlib.suppress(queue.Empty):
                result = results.get(timeout=0.2)
                if result is _END:
                    break
                yield result
        running.result()

    def close(self) -> None:
        """Cancel all calls, kill the actors, and end the loop's thread."""
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        # The loop stays open: Ray hands the ends of cancelled calls to it, and would log an error for each.

    async def _close(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for pool in (self._workers, *self._readers):
            pool.close()

    async def _run(self, sources: Iterator[Iterable[Any]], deliver: Callable[[Any], None]) -> None:
        """Read and work on all batches, and pass each result to `deliver`. Raise the first error."""

        async def feed(reader: Any) -> None:
            """Have one reader read source after source, and start the work on each batch."""
            for source in sources:
                source_id = next(self._source_ids)
                for position in itertools.count():
                    await self._free_slots.acquire()
                    read = functools.partial(reader.call, source_id, source, position, returns=2)
                    has_batch, batch = await read()
                    if not has_batch:
                        self._free_slots.release()
                        break
                    tasks.create_task(work(batch, read))
                    del batch  # Otherwise it would stay in the object store while this waits for a free slot.

        async def work(batch: Any, read: Callable[[], Any]) -> None:
            """Deliver a batch's result, and free its slot."""
            deliver(await self._work(batch, read))
            self._free_slots.release()

        self._workers.grow_to(self._initial_workers)  # They start while the first batch is read.
        try:
            async with asyncio.TaskGroup() as tasks:
                for reader in self._readers:
                    tasks.create_task(feed(reader))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self, batch: Any, read_again: Callable[[], Any]) -> Any:
        """Return a worker's result for a batch. If Ray has lost the batch, read it again."""
        from ray.exceptions import ObjectLostError

        from cluster.ray_data.pool import MAX_ATTEMPTS

        for _ in range(MAX_ATTEMPTS):
            try:
                (result,) = await self._workers.call(batch)
                return result
            except ObjectLostError:  # The reader's machine is gone.
                _, batch = await read_again()
        raise JobFailedError(f"Ray lost the same batch {MAX_ATTEMPTS} times. The same command continues the work.")
