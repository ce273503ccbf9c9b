"""Where a job's batches are summarized: in this process, in its threads, or on Ray."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from finetune.summarizing.backends.base import Backend
from finetune.summarizing.backends.endpoint import REQUESTS_AT_ONCE
from finetune.summarizing.batch.rows import Row, with_summary
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.summarizer import SummaryWarnings, backend_of
from gapsum.runtime.output import json_line
from gapsum.runtime.progress import say

BATCH_CHARACTERS = 8_000_000


@dataclass(frozen=True)
class RowBatch:
    first: int
    rows: list[Row]


@dataclass(frozen=True)
class FinishedBatch:
    first: int
    end: int
    lines: bytes
    doubts: SummaryWarnings
    seconds: float
    # The worker's own, since a cluster's machines may have GPUs where this one has none.
    fallback: str | None


def summarize_batches(
    batches: Iterator[RowBatch], backend: Backend, settings: SummarizeSettings, store: Callable[[FinishedBatch], None]
) -> None:
    """Summarize all batches, and hand each result to `store`, in any order."""
    if backend.model.is_endpoint:
        backend.load()
        _in_threads(batches, lambda batch: store(_summarized(backend, batch)), settings.workers or REQUESTS_AT_ONCE)
    elif settings.ray_address or (settings.workers or backend.local_gpus()) > 1:
        _on_ray(batches, dataclasses.replace(settings, model=backend.model.canonical_name), backend.local_gpus(), store)
    else:
        backend.load()
        for batch in batches:
            store(_summarized(backend, batch))


def _in_threads(batches: Iterator[RowBatch], work: Callable[[RowBatch], None], most: int) -> None:
    """Each thread stores its own answer, so that a stop or an error loses none that is under way."""
    with ThreadPoolExecutor(most) as pool:
        started = (pool.submit(work, batch) for batch in batches)
        running = set(itertools.islice(started, most))
        try:
            while running:
                ended, running = wait(running, return_when=FIRST_COMPLETED)
                for request in ended:
                    request.result()
                running.update(itertools.islice(started, len(ended)))
        finally:
            if running:
                say(f"Waiting for the {len(running)} answer(s) under way. A kill would lose only those.")


def _summarized(backend: Backend, batch: RowBatch) -> FinishedBatch:
    doubts, lines, start = SummaryWarnings(), [], time.perf_counter()
    summaries = backend.summaries([row["document"] for row in batch.rows], backend.settings)
    for row, summary in zip(batch.rows, summaries, strict=True):
        doubts.add(summary)
        lines.append(json_line(with_summary(row, summary)))
    seconds = time.perf_counter() - start
    return FinishedBatch(batch.first, batch.first + len(lines), b"".join(lines), doubts, seconds, backend.fallback)


def _on_ray(
    batches: Iterator[RowBatch], settings: SummarizeSettings, gpus: int, store: Callable[[FinishedBatch], None]
) -> None:
    from cluster.ray_data.pipeline import ray_pipeline

    with ray_pipeline(
        functools.partial(_ray_worker, settings, backend_of(settings).identity()),
        workers=settings.workers,
        address=settings.ray_address,
        batch_bytes=2 * BATCH_CHARACTERS,
        stall_minutes=settings.stall_minutes,
        gpus=None if settings.device == "cpu" else gpus,
        read_here=True,
    ) as run:
        for done in run([batches]):
            store(done)


def _ray_worker(
    settings: SummarizeSettings, identity: Mapping[str, Any] | None = None
) -> Callable[[RowBatch], FinishedBatch]:
    import torch

    torch.set_num_threads(1)  # It has one CPU, whatever the environment says.
    (backend := backend_of(settings)).load()
    if identity:  # A worker may start hours after the job, or on a node that has another revision of the model.
        backend.require_same_model(str(settings.out), identity)
    return functools.partial(_summarized, backend)
