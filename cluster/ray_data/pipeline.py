"""Sources are read into batches by a few actors, and the batches are worked on by many.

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

_WORKERS_FOR_A_READER = 4
_END = object()


@contextlib.contextmanager
def ray_pipeline(
    make_worker: Callable[[], Callable[[Batch], Result]],
    *,
    workers: int | None,
    address: str | None,
    batch_bytes: int,
    expected_batches: int = 1,
    most_readers: int | None = None,
    stall_minutes: float | None = None,
    gpus: int | None = None,
    read_here: bool = False,
) -> Iterator[Callable[[Sequence[Iterable[Batch]]], Iterator[Result]]]:
    """Gives a function that runs all batches of some sources through the workers, and yields results as they come.

    A source is iterated inside a reader, and must give the same batches each time: after a death it is read again up
    to the place reached. A worker may get a batch twice. `batch_bytes` sizes a private Ray's object store.
    Workers for `expected_batches` start at once, beside the readers; any others start when a batch finds none.

    With `gpus`, which a private Ray is given, each worker takes a GPU if Ray has any. With `read_here`, sources are
    read once, in this process: for work that takes far longer than the reading.
    """
    cpus = workers or gpus or usable_cpus()
    with ray_session(address, cpus=cpus, gpus=gpus or 0, store_bytes=2 * _most_batches(cpus) * batch_bytes) as all_cpus:
        all_gpus = 0 if gpus is None else cluster_gpus()
        workers = workers or all_gpus or all_cpus
        readers = 0 if read_here else min(_reader_count(workers), most_readers or workers)
        watch = StallWatch(stall_minutes)
        pipeline = _Pipeline(make_worker, workers, min(all_gpus, 1), readers, expected_batches, watch)
        with contextlib.closing(pipeline):
            yield pipeline.run


def _reader_count(workers: int) -> int:
    return math.ceil(workers / _WORKERS_FOR_A_READER)


def _most_batches(workers: int) -> int:
    return workers + 2 * _reader_count(workers)


class SourceReader:
    """Gives batch number `position` of a source. Asked in order, it reads the source once."""

    def __init__(self) -> None:
        self._next: tuple[int, int] | None = None
        self._batches: Iterator[Any] = iter(())

    def __call__(self, key: int, source: Iterable[Any], position: int) -> tuple[bool, Any]:
        if self._next != (key, position):
            self._batches = itertools.islice(source, position, None)
        self._next = None  # In case the source raises.
        batch = next(self._batches, _END)
        self._next = (key, position + 1)
        return (False, None) if batch is _END else (True, batch)


class _ReaderHere:
    """Stands in for a pool of one reader. It never dies, so it is asked for each batch once."""

    def __init__(self) -> None:
        self._read = SourceReader()

    async def call(self, *arguments: Any, returns: int) -> tuple[bool, Any]:
        return await asyncio.to_thread(self._read, *arguments)

    def close(self) -> None:
        pass


class _Pipeline:
    """The event loop has a thread of its own, so that the caller may have a loop too, and signals reach the caller."""

    def __init__(
        self,
        make_worker: Callable[[], Callable[[Any], Any]],
        workers: int,
        gpus_each: int,
        readers: int,
        first_workers: int,
        watch: StallWatch,
    ) -> None:
        from cluster.ray_data.pool import ActorPool

        self._first_workers = max(first_workers, 1)
        self._workers = ActorPool("worker", make_worker, watch, size=workers, cpus=1, gpus=gpus_each)
        self._readers: list[Any] = [ActorPool("reader", SourceReader, watch, size=1, cpus=0) for _ in range(readers)]
        self._readers = self._readers or [_ReaderHere()]
        self._room = asyncio.Semaphore(_most_batches(workers))
        self._keys = itertools.count()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, sources: Sequence[Iterable[Any]]) -> Iterator[Any]:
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
        async def feed(reader: Any) -> None:
            for source in sources:
                key = next(self._keys)
                for position in itertools.count():
                    await self._room.acquire()
                    read = functools.partial(reader.call, key, source, position, returns=2)
                    found, batch = await read()
                    if not found:
                        self._room.release()
                        break
                    tasks.create_task(work(batch, read))
                    del batch  # Or it would stay in the store while this waits for room.

        async def work(batch: Any, read: Callable[[], Any]) -> None:
            deliver(await self._work(batch, read))
            self._room.release()

        self._workers.grow_to(self._first_workers)  # They start while the first batch is read.
        try:
            async with asyncio.TaskGroup() as tasks:
                for reader in self._readers:
                    tasks.create_task(feed(reader))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self, batch: Any, read_again: Callable[[], Any]) -> Any:
        from ray.exceptions import ObjectLostError

        from cluster.ray_data.pool import ATTEMPTS

        for _ in range(ATTEMPTS):
            try:
                return (await self._workers.call(batch))[0]
            except ObjectLostError:  # The reader's machine is gone.
                _, batch = await read_again()
        raise JobFailedError(f"Ray lost the same batch {ATTEMPTS} times. The same command continues the work.")
