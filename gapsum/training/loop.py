"""The one training loop.

The host runs a step ahead of the device, and the ranks never wait for each other's hosts. After each step they post
how it went, and what they will do two steps on; that post is read when the later step begins.
"""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gapsum.io import formats
from gapsum.model.batches.static_shape import Budget
from gapsum.runtime.errors import DivergedError, GapsumError, StoppedError
from gapsum.runtime.pulse import PULSE
from gapsum.runtime.seeds import derived_seed
from gapsum.training.checkpoint.ranking import Ranking
from gapsum.training.checkpoint.saving import Saver
from gapsum.training.distributed.posting import Moment, Post
from gapsum.training.divergence import LossWatch
from gapsum.training.engines.engine import Engine
from gapsum.training.reporter import Reporter
from gapsum.training.settings import TrainingSettings
from gapsum.training.task import Task, Work
from gapsum.training.tuning.hardware import peak_memory_bytes

_STEPS_AHEAD = 2
# The first steps of a start may compile.
_SLOW_STEPS = 3


class _Intent(NamedTuple):
    """What a rank has for a coming step, and what it wishes done before that."""

    passes: float
    has_failed: float
    wants_to_stop: float
    wants_to_save: float
    is_flushing: float


@dataclasses.dataclass
class _Notice:
    post: Post
    work: Future[Work] | None
    # The wishes about saving are stale once there is a later save.
    saved_step: int | None
    # The step whose outcome it carries, until that is taken in: its number, work and beginning.
    taken: tuple[int, Work, Moment] | None


@dataclasses.dataclass
class Loop:
    settings: TrainingSettings
    task: Task
    engine: Engine
    saver: Saver
    reporter: Reporter | None
    budget: Budget
    stop_requested: Callable[[], bool]
    step: int
    saved_step: int | None
    ranking: Ranking
    watch: LossWatch

    def __post_init__(self) -> None:
        self._world = self.engine.world
        self._saved_at = time.monotonic()
        self._notices: collections.deque[_Notice] = collections.deque()
        self._upcoming = self._upcoming_work()
        self._began = Moment(self._world.device)
        self._reporting_failure: Exception | None = None
        self._latest_loss = math.nan

    def run(self) -> None:
        settings, steady_from = self.settings, self.step + _SLOW_STEPS
        PULSE.recent_steps.clear()
        with contextlib.closing(self._upcoming):
            for _ in range(2):
                self._post()
            while self.step < settings.steps and not self._out_of_patience():
                with PULSE.steady(self.step >= steady_from):
                    if not self._advance():
                        break
                if self._validates(self.step):
                    self._validate()
                if self.step % settings.save_every == 0 or self.step in self._kept_steps():
                    self._save()
        self._save()
        self._catch_up()
        self.saver.settle()
        if self.step < settings.steps and not self._out_of_patience():
            self._world.raise_first(
                StoppedError(f"Stopped and saved at step {self.step:,}. The same command continues.")
            )

    def _advance(self) -> bool:
        """Take the next step, unless any rank was asked to stop."""
        notice = self._notices.popleft()
        self._take_in(notice)
        intents, divisors, _ = self._columns(notice)
        most = _Intent(*intents.max(0))
        assert notice.work
        if most.has_failed:
            self._fail(notice.work)
        if most.wants_to_stop:
            return False
        if notice.saved_step == self.saved_step:
            if most.wants_to_save:
                self._save()
            elif not most.is_flushing:
                self.saver.settle()
        work = notice.work.result()
        passes = int(most.passes) if self.engine.in_lockstep else len(work.micro_batches)
        self._post(work, self._train_on(work, max(passes, 1), (1 / divisors.sum(0).clip(min=1)).tolist()))
        return True

    def _columns(self, notice: _Notice) -> list[np.ndarray]:
        """Every rank's intent, its divisors for the coming step, and the outcome of the step that it tells of."""
        return np.split(notice.post.table.numpy(), np.cumsum([len(_Intent._fields), len(self.task.terms)]), axis=1)

    def _train_on(self, work: Work, passes: int, shares: Sequence[float]) -> Tensor:
        """One optimizer step. Returns this rank's part of each term's sum and of the squared gradient norm.

        The number of steps that were skipped so far comes last.
        """
        self.step += 1
        # Seeding each step leaves no generator state to save.
        torch.manual_seed(derived_seed(self.settings.seed, "dropout", self.step, self._world.rank))
        scales = [term.weight * share for term, share in zip(self.task.terms, shares, strict=True)]
        sums = torch.zeros(len(scales), dtype=torch.float64, device=self._world.device)
        for index in range(passes):
            batch = work.micro_batches[index] if index < len(work.micro_batches) else self.task.filler()
            sums += self.engine.accumulate(batch, scales, last=index == passes - 1)
            PULSE.beat()
        squares, guard = self.engine.step(self.step, sums), self.engine.guard
        return torch.cat([sums, squares[None], guard.skipped[None] if guard else sums.new_zeros(1)])

    def _post(self, taken: Work | None = None, results: Tensor | None = None) -> None:
        pending, failed = next(self._upcoming, None), self._reporting_failure is not None
        passes, divisors = 0, (0,) * len(self.task.terms)
        if pending:
            start = time.monotonic()
            wait([pending])
            if self.reporter:
                self.reporter.waited(time.monotonic() - start)
            if isinstance(pending.exception(), GapsumError | OSError):
                failed = True
            else:
                passes, divisors = len(pending.result().micro_batches), pending.result().divisors
        overdue = time.monotonic() - self._saved_at > self.settings.save_minutes * 60
        numbers = [*_Intent(passes, failed, self.stop_requested(), overdue, not self.saver.is_flushed), *divisors]
        if taken:
            memory = peak_memory_bytes(self._world.device) if self._logs(self.step) else 0
            numbers += [*taken.counts.values(), *taken.divisors, taken.flops, memory]
        post = Post(self._world, numbers, torch.empty(0, device=self._world.device) if results is None else results)
        outcome = (self.step, taken, self._began) if taken else None
        self._notices.append(_Notice(post, pending, self.saved_step, outcome))
        self._began = post.moment

    def _take_in(self, notice: _Notice) -> None:
        """Stop if the step that it tells of was not finite, and otherwise report it."""
        outcomes = self._columns(notice)[2]
        if notice.taken is None:
            return
        (step, work, began), notice.taken = notice.taken, None
        terms, widths = self.task.terms, [len(work.counts), len(self.task.terms), 2, len(self.task.terms)]
        counts, divisors, (flops, _), sums, (gradient, skipped) = np.split(outcomes.sum(0), np.cumsum(widths))
        means = (sums / divisors.clip(min=1)).tolist()
        loss = sum(term.weight * mean for term, mean in zip(terms, means, strict=True))
        for what, value in (("loss", loss), ("gradient", gradient)):
            if not math.isfinite(value):
                self._diverged(f"The {what} is not finite at step {step:,}")
        self.watch.add(step, loss)
        self._latest_loss = loss
        if self.watch.has_blown_up():
            self._stop_after_blow_up(step)
        summed = dict(zip(work.counts, map(int, counts), strict=True))
        seconds = notice.post.moment.seconds_since(began)
        PULSE.recent_steps.append(seconds)
        self._report(lambda reporter: reporter.count(step, loss, summed, float(flops), seconds))
        if self._logs(step):
            values = {"loss": loss, "gradient_norm": math.sqrt(gradient), **self.task.place_in_data(step)}
            # Where only one has a weight, it is the loss.
            alone = sum(bool(term.weight) for term in terms) == 1
            for term, mean, divisor in zip(terms, means, divisors, strict=True):
                if divisor and not (alone and term.weight):
                    values[f"loss_{term.name}"] = mean
            if self.settings.skip_spikes:
                values["skipped_steps"] = round(skipped / self._world.size)
            for index, group in enumerate(self.engine.groups):
                values[f"{group.name or index}_learning_rate" if index else "learning_rate"] = group.schedule.rate(step)
            memory = outcomes[:, sum(widths[:2]) + 1].max().item()
            values |= {"world_size": self._world.size, "memory_gb": round(memory / 1e9, 3)}
            self._report(lambda reporter: reporter.log(step, values))

    def _catch_up(self, then: Callable[[Reporter], None] = lambda reporter: None) -> None:
        """Wait for the steps so far, and see that they are sound and reported."""
        for notice in self._notices:
            self._take_in(notice)
        self._report(then)
        self._world.raise_first(self._reporting_failure)

    def _report(self, tell: Callable[[Reporter], None]) -> None:
        try:
            if self.reporter and not self._reporting_failure:
                tell(self.reporter)
        except (GapsumError, OSError) as error:
            self._reporting_failure = error

    def _fail(self, work: Future[Work]) -> None:
        """A rank could not report, or has no work for the next step. The steps so far are sound."""
        self._catch_up()
        try:
            self._world.together(work.result)
        finally:
            if self.step:
                self._save()
                self.saver.settle()

    def _stop_after_blow_up(self, step: int) -> None:
        if self.settings.stop_on_blow_up:
            rise = f"from about {self.watch.lowest:.2g} to {self._latest_loss:.3g}"
            remedy = ", or if the data explains that, with --no-stop-on-blow-up"
            self._diverged(f"The loss has blown up, {rise} at step {step:,}", remedy)

    @PULSE.steady(False)
    def _diverged(self, cause: str, remedy: str = "") -> None:
        self.saver.settle()
        step = self.saver.go_back(self.watch.sound_step)
        kept = "It was not saved before that" if step is None else f"The checkpoint of step {step:,} is kept"
        self._world.raise_first(DivergedError(f"{cause}. {kept}. Continue with a lower --learning-rate{remedy}."))

    def _validates(self, step: int) -> bool:
        return step == self.settings.steps or step % self.task.validate_every == 0

    def _logs(self, step: int) -> bool:
        return step == 1 or step % self.settings.log_every == 0 or self._validates(step)

    def _kept_steps(self) -> list[int]:
        return [*self.ranking.steps, *self.task.snapshots]

    def _out_of_patience(self) -> bool:
        return 0 < self.task.patience <= self.ranking.validations_since_best

    def _upcoming_work(self) -> Generator[Future[Work], None, None]:
        def load(step: int) -> Work:
            return self.task.work(step, self._world, self.budget).pinned_for(self._world.device)

        queue: collections.deque[Future[Work]] = collections.deque()
        loader = ThreadPoolExecutor(1)
        try:
            for step in range(self.step + 1, self.settings.steps + 1):
                queue.append(loader.submit(load, step))
                if len(queue) > _STEPS_AHEAD:
                    yield queue.popleft()
            yield from queue
        finally:
            loader.shutdown(cancel_futures=True)

    def _validate(self) -> None:
        self._catch_up()
        self.saver.settle()
        with self.engine.evaluating() as model:
            validation = self.task.validate(model, self._world, Budget(self.budget.tokens))
        if not all(map(math.isfinite, validation.scores.values())):
            self._diverged(f"The validation loss is not finite at step {self.step:,}")
        validation_loss = validation.scores.get("validation_loss")
        if self.step == self.settings.steps and self.watch.ends_in_a_spike(self.settings.batch_size, validation_loss):
            self._stop_after_blow_up(self.step)
        self.watch.validation_loss = validation_loss
        if validation.criterion is not None:
            self.ranking.add(self.step, validation.criterion, self.task.keep_best)
        self._catch_up(lambda reporter: reporter.validated(self.step, validation))
        self._began = Moment(self._world.device)  # This time does not count against the training speed.

    def _save(self) -> None:
        if self.saved_step != self.step:
            self._catch_up(Reporter.flush)
            state = {"ranking": formats.RANKING.dump(self.ranking), "watch": formats.LOSS_WATCH.dump(self.watch)}
            state |= {"guard": self.engine.guard.state()} if self.engine.guard else {}
            self.saver.save(self.step, state, self._kept_steps(), self.watch.sound_step)
            self.saved_step, self._saved_at = self.step, time.monotonic()
            self._began = Moment(self._world.device)
