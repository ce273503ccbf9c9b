"""Lets the host run a step ahead of the device, by exchanging what the ranks must agree on two steps early."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.runtime.errors import GapsumError
from gapsum.training.distributed.async_all_reduce import AsyncAllReduce, DeviceTimestamp
from gapsum.training.distributed.world import World
from gapsum.training.task import RankBatch, Task

# How many steps early the ranks announce a step. So many all-reduces, called messages here, are under way at a time.
STEPS_AHEAD = 2
# How many batches the loader's thread prepares beyond those that the messages describe.
_PREFETCHED_BATCHES = 2


@dataclass(frozen=True)
class RankStatus:
    """What a rank asks of all ranks before a step.

    In a `PendingStep` it combines all ranks: `has_flushed_checkpoint` must hold on every one, and the others on any.
    """

    # The rank could not load its batch or write the metrics.
    has_failed: bool = False
    # It has received a stop signal.
    wants_to_stop: bool = False
    # `--save-minutes` have passed by its clock.
    wants_to_save: bool = False
    # A checkpoint is being saved, and the rank's part has reached the disk or the store.
    has_flushed_checkpoint: bool = False


@dataclass(frozen=True)
class StepOutput:
    """One rank's part of a step that was just launched. The device may not have computed the tensors yet."""

    step: int
    batch: RankBatch
    loss_sums: Tensor  # One for each term of the loss.
    squared_gradient_norm: Tensor
    skipped_steps: Tensor  # In the whole run so far. It is the same on all ranks.


@dataclass(frozen=True)
class StepResult:
    """A finished step, summed over all ranks and read back to the host."""

    step: int
    loss: float
    # The unweighted mean of each term of the loss, and the count that it was divided by.
    term_means: list[float]
    term_divisors: list[float]
    gradient_norm: float
    skipped_steps: int
    counts: dict[str, int]
    flops: float
    seconds: float  # On this rank's device.
    peak_memory_bytes: float  # The highest of any rank, or 0 if the step is not logged.


@dataclass(frozen=True)
class PendingStep:
    """The step that is to run next, as the ranks have agreed on it."""

    # This rank's part of the global batch. It has been loaded; `result()` raises if that failed.
    batch: Future[RankBatch]
    # For each term of the loss, its count in the global batch.
    global_divisors: list[float]
    # The most micro-batches that any rank has.
    max_micro_batches: int
    status: RankStatus
    # The result of the step before last, unless `LookAhead.wait_for_results` has given it already.
    earlier_result: StepResult | None


@dataclass(frozen=True)
class _LaunchedStep:
    """What a rank remembers of a step until the step's result is read."""

    step: int
    batch: RankBatch
    started: DeviceTimestamp


@dataclass
class _Message:
    """An all-reduce that is under way, with what this rank needs to make sense of it."""

    all_reduce: AsyncAllReduce
    coming_batch: Future[RankBatch] | None  # None after the last step.
    unread_step: _LaunchedStep | None
    predates_save: bool = False


class LookAhead:
    """Loads the coming batches, and exchanges all that the ranks must share without making them wait.

    Before a step, the ranks need the token count of the global batch, to scale the loss, and must agree on whether to
    stop or save. After it, they need the global loss, to log it and to notice divergence. Blocking collectives would
    idle every GPU twice a step, until the slowest host has caught up. So each rank sends one asynchronous all-reduce
    after launching step n, and reads it before launching step n + 2:

        launch n -> send -> receive -> launch n + 1 -> send -> receive -> launch n + 2
                     |                                            ^
                     +--------------------------------------------+

    The message holds the result of step n, the counts of step n + 2, and the rank's status. While the host waits for
    it, the device has step n + 1 to work on. The gradients are never late, but two things are, by one step:

    - The loss of step n is logged and checked only when step n + 1 has been launched. Validating and saving first call
      `wait_for_results`, so that neither happens after a bad step.
    - A request to stop or save that comes during step n takes effect after step n + 1.
    """

    def __init__(self, task: Task, world: World, budget: MicroBatchBudget, steps: range) -> None:
        self._terms = task.terms
        self._world = world
        self._batches = _prefetch_batches(task, world, budget, steps)
        self._messages: collections.deque[_Message] = collections.deque()
        self._step_started = DeviceTimestamp(world.device)

    def send(self, output: StepOutput | None, peak_memory_bytes: int, get_status: Callable[[], RankStatus]) -> float:
        """Start the all-reduce for the next batch that has none. Return the seconds spent waiting for the loader.

        `output` is that of the step just launched. The first `STEPS_AHEAD` messages have none. The status is asked for
        after the wait, so that it includes a signal that came meanwhile.
        """
        coming_batch = next(self._batches, None)
        waiting_since = time.monotonic()
        if coming_batch:
            wait([coming_batch])
        data_wait_seconds = time.monotonic() - waiting_since

        host_fields = self._describe_coming_step(coming_batch, get_status())
        device_fields, launched_step = {}, None
        if output:
            host_fields |= {
                "counts": list(output.batch.counts.values()),
                "divisors": list(output.batch.divisors),
                "flops": [output.batch.flops],
                "peak_memory_bytes": [peak_memory_bytes],
            }
            device_fields = {
                "loss_sums": output.loss_sums,
                "squared_gradient_norm": output.squared_gradient_norm.reshape(1),
                "skipped_steps": output.skipped_steps.reshape(1),
            }
            launched_step = _LaunchedStep(output.step, output.batch, self._step_started)

        all_reduce = AsyncAllReduce(self._world, host_fields, device_fields)
        self._messages.append(_Message(all_reduce, coming_batch, launched_step))
        self._step_started = all_reduce.timestamp
        return data_wait_seconds

    def receive(self) -> PendingStep:
        """Wait for the oldest message, and return the step that it announces."""
        message = self._messages.popleft()
        assert message.coming_batch, "There is no step after the last."
        earlier_result = self._read_result(message)
        fields = message.all_reduce.wait()
        status = RankStatus(
            has_failed=bool(fields["has_failed"].any()),
            wants_to_stop=bool(fields["wants_to_stop"].any()),
            wants_to_save=bool(fields["wants_to_save"].any()),
            has_flushed_checkpoint=bool(fields["has_flushed_checkpoint"].all()),
        )
        if message.predates_save:
            status = dataclasses.replace(status, wants_to_save=False, has_flushed_checkpoint=False)
        return PendingStep(
            batch=message.coming_batch,
            global_divisors=fields["coming_divisors"].sum(0).tolist(),
            max_micro_batches=int(fields["coming_micro_batches"].max()),
            status=status,
            earlier_result=earlier_result,
        )

    def wait_for_results(self) -> Iterator[StepResult]:
        """Wait for all messages, and yield the results that were not read yet. The coming steps stay announced."""
        for message in self._messages:
            if result := self._read_result(message):
                yield result

    def cancel_save_requests(self) -> None:
        """Ignore what the messages under way say about saving, because a newer save has just begun."""
        for message in self._messages:
            message.predates_save = True

    def restart_step_timer(self) -> None:
        """Leave the time since the last step, such as that of a validation, out of the training speed."""
        self._step_started = DeviceTimestamp(self._world.device)

    def close(self) -> None:
        """Stop loading batches. The results that are under way can still be read."""
        self._batches.close()

    def _describe_coming_step(self, batch: Future[RankBatch] | None, status: RankStatus) -> dict[str, list[float]]:
        """Return the fields that announce a step: the size of this rank's batch, and the rank's status."""
        loading_failed = batch is not None and isinstance(batch.exception(), GapsumError | OSError)
        micro_batches, divisors = 0, (0,) * len(self._terms)
        if batch and not loading_failed:
            micro_batches, divisors = len(batch.result().micro_batches), batch.result().divisors
        return {
            "coming_micro_batches": [micro_batches],
            "coming_divisors": list(divisors),
            "has_failed": [status.has_failed or loading_failed],
            "wants_to_stop": [status.wants_to_stop],
            "wants_to_save": [status.wants_to_save],
            "has_flushed_checkpoint": [status.has_flushed_checkpoint],
        }

    def _read_result(self, message: _Message) -> StepResult | None:
        """Wait for a message, and return the result that it carries. Each result is returned only once."""
        fields = message.all_reduce.wait()
        launched_step, message.unread_step = message.unread_step, None
        if launched_step is None:
            return None
        seconds = message.all_reduce.timestamp.seconds_since(launched_step.started)
        return self._sum_over_ranks(launched_step, fields, seconds)

    def _sum_over_ranks(self, launched: _LaunchedStep, fields: Mapping[str, np.ndarray], seconds: float) -> StepResult:
        """Combine the ranks' parts of a step. Each field has a row for each rank."""
        divisors = fields["divisors"].sum(0)
        term_means = (fields["loss_sums"].sum(0) / divisors.clip(min=1)).tolist()
        counts = fields["counts"].sum(0)
        return StepResult(
            step=launched.step,
            loss=sum(term.weight * mean for term, mean in zip(self._terms, term_means, strict=True)),
            term_means=term_means,
            term_divisors=divisors.tolist(),
            gradient_norm=math.sqrt(fields["squared_gradient_norm"].sum()),
            skipped_steps=int(fields["skipped_steps"].max()),
            counts={name: int(count) for name, count in zip(launched.batch.counts, counts, strict=True)},
            flops=float(fields["flops"].sum()),
            seconds=seconds,
            peak_memory_bytes=float(fields["peak_memory_bytes"].max()),
        )


def _prefetch_batches(
    task: Task, world: World, budget: MicroBatchBudget, steps: range
) -> Generator[Future[RankBatch], None, None]:
    """Yield this rank's batch for each step, while a thread loads the following ones."""

    def load(step: int) -> RankBatch:
        return task.load_batch(step, world, budget).pinned_for(world.device)

    queue: collections.deque[Future[RankBatch]] = collections.deque()
    loader = ThreadPoolExecutor(1)
    try:
        for step in steps:
            queue.append(loader.submit(load, step))
            if len(queue) > _PREFETCHED_BATCHES:
                yield queue.popleft()
        yield from queue
    finally:
        loader.shutdown(cancel_futures=True)
