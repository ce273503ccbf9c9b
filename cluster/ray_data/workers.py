"""Gives a resumable job its workers, and starts Ray only when there is work for them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cluster.ray_data.settings import RayWorkerSettings

# Iterating a source reads some input and yields its batches, the same ones each time.
BatchSource = Iterable[Any]


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """Describes the workers that a job needs. `ray_pipeline` says what the sizes do."""

    # Each worker process calls this once. The result is then called with each batch.
    make_worker: Callable[[], Callable[[Any], Any]]
    batch_bytes: int
    expected_batches: int = 1
    max_readers: int | None = None


class Workers(Protocol):
    """Runs the batches of one job. The tests run them in their own process."""

    def run(self, spec: WorkerSpec, sources: Sequence[BatchSource]) -> Iterator[Any]:
        """Give every batch of the sources to a worker, and yield the results in any order."""

    def close(self) -> None:
        """Stop the workers."""


class RayWorkers:
    """Runs batches on Ray actors, which the first `run` starts. A job that lacks only its manifest needs no Ray."""

    def __init__(self, settings: RayWorkerSettings) -> None:
        self._settings = settings
        self._exit_stack = contextlib.ExitStack()
        self._run_on_ray: Callable[[Sequence[BatchSource]], Iterator[Any]] | None = None

    def run(self, spec: WorkerSpec, sources: Sequence[BatchSource]) -> Iterator[Any]:
        """Give every batch of the sources to a worker, and yield the results in any order."""
        from cluster.ray_data.pipeline import ray_pipeline

        if self._run_on_ray is None:
            pipeline = ray_pipeline(
                spec.make_worker,
                workers=self._settings.workers,
                address=self._settings.ray_address,
                stall_minutes=self._settings.stall_minutes,
                batch_bytes=spec.batch_bytes,
                expected_batches=spec.expected_batches,
                max_readers=spec.max_readers,
            )
            self._run_on_ray = self._exit_stack.enter_context(pipeline)
        return self._run_on_ray(sources)

    def close(self) -> None:
        """Stop the actors, and Ray too if `run` started it."""
        self._run_on_ray = None
        self._exit_stack.close()
