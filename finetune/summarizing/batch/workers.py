"""Summarizes a job's batches: in this process, in threads that ask a server, or in workers on Ray."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from finetune.summarizing.backends.base import Backend
from finetune.summarizing.backends.endpoint import CONCURRENT_REQUESTS
from finetune.summarizing.batch.rows import Row, with_summary
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.summarizer import SummaryWarnings, create_backend
from gapsum.runtime.output import json_line
from gapsum.runtime.progress import say

# A batch ends once its documents have this much text.
BATCH_CHARACTERS = 8_000_000


@dataclass(frozen=True)
class RowBatch:
    """Holds consecutive rows that await their summaries. `first` is the number of the first one in the output."""

    first: int
    rows: list[Row]


@dataclass(frozen=True)
class FinishedBatch:
    """Holds the summarized rows from number `first` up to `end`, as JSON Lines."""

    first: int
    end: int
    lines: bytes
    warnings: SummaryWarnings
    seconds: float
    # This comes from the worker, since a cluster's machines may have GPUs where the job's own machine has none.
    cpu_fallback_warning: str | None


def summarize_batches(
    batches: Iterator[RowBatch], backend: Backend, settings: SummarizeSettings, store: Callable[[FinishedBatch], None]
) -> None:
    """Summarize all batches, and hand each result to `store`, in any order."""

    def summarize_and_store(batch: RowBatch) -> None:
        store(_summarize_batch(backend, batch))

    if backend.model.is_endpoint:
        backend.load()
        _run_in_threads(batches, summarize_and_store, settings.workers or CONCURRENT_REQUESTS)
        return

    gpus = backend.local_gpus()
    worker_count = gpus if settings.workers is None else settings.workers
    if settings.ray_address or worker_count > 1:
        worker_settings = dataclasses.replace(settings, model=backend.model.canonical_name)
        _summarize_on_ray(batches, worker_settings, gpus, store)
    else:
        backend.load()
        for batch in batches:
            summarize_and_store(batch)


def _summarize_batch(backend: Backend, batch: RowBatch) -> FinishedBatch:
    """Run a loaded backend on one batch."""
    start = time.perf_counter()
    warnings = SummaryWarnings()
    lines = []
    summaries = backend.summarize([row["document"] for row in batch.rows], backend.settings)
    for row, summary in zip(batch.rows, summaries, strict=True):
        warnings.add(summary)
        lines.append(json_line(with_summary(row, summary)))
    return FinishedBatch(
        first=batch.first,
        end=batch.first + len(lines),
        lines=b"".join(lines),
        warnings=warnings,
        seconds=time.perf_counter() - start,
        cpu_fallback_warning=backend.cpu_fallback_warning,
    )


def _run_in_threads(batches: Iterator[RowBatch], summarize_and_store: Callable[[RowBatch], None], threads: int) -> None:
    """Keep `threads` batches under way until all are done.

    Each thread stores its own result, so that a stop or an error loses no answer that is under way.
    """
    with ThreadPoolExecutor(threads) as pool:
        futures = (pool.submit(summarize_and_store, batch) for batch in batches)  # Taking one starts it.
        running = set(itertools.islice(futures, threads))
        try:
            while running:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                for future in finished:
                    future.result()  # This raises the thread's error, if it had one.
                running.update(itertools.islice(futures, len(finished)))
        finally:
            if running:
                say(f"Waiting for the {len(running)} answer(s) under way. A kill would lose only those.")


def _summarize_on_ray(
    batches: Iterator[RowBatch], settings: SummarizeSettings, gpus: int, store: Callable[[FinishedBatch], None]
) -> None:
    """Summarize the batches in Ray workers, each with its own copy of the model. This process stores the results."""
    from cluster.ray_data.pipeline import ray_pipeline

    with ray_pipeline(
        functools.partial(_start_ray_worker, settings, create_backend(settings).identity()),
        workers=settings.workers,
        address=settings.ray_address,
        batch_bytes=2 * BATCH_CHARACTERS,
        stall_minutes=settings.stall_minutes,
        gpus=None if settings.device == "cpu" else gpus,
        read_in_driver=True,
    ) as run:
        for finished in run([batches]):
            store(finished)


def _start_ray_worker(
    settings: SummarizeSettings, identity: Mapping[str, Any] | None = None
) -> Callable[[RowBatch], FinishedBatch]:
    """Load the model in a Ray worker, and return the function that summarizes a batch."""
    import torch

    torch.set_num_threads(1)  # Ray gives a worker one CPU, whatever the environment says.
    backend = create_backend(settings)
    backend.load()
    if identity:  # A worker may start hours after the job, or on a node that has another revision of the model.
        backend.require_same_model(str(settings.out), identity)
    return functools.partial(_summarize_batch, backend)
