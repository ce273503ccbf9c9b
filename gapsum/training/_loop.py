"""The one training loop."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from gapsum._errors import DivergedError, GapsumError, StoppedError
from gapsum._seeds import derived_seed
from gapsum.training._engine import Engine
from gapsum.training._hardware import peak_memory_bytes
from gapsum.training._ranking import Ranking
from gapsum.training._reporter import Reporter
from gapsum.training._saving import Saver
from gapsum.training._settings import TrainingSettings
from gapsum.training._task import Task, Work

_STEPS_AHEAD = 2


@dataclasses.dataclass
class Loop:
    settings: TrainingSettings
    task: Task
    engine: Engine
    saver: Saver
    reporter: Reporter | None
    token_budget: int
    stop_requested: Callable[[], bool]
    step: int
    saved_step: int | None
    ranking: Ranking

    def __post_init__(self) -> None:
        self._world = self.engine.world
        self._saved_at = time.monotonic()
        # The last step's loss, and the sum of all so far. They stay on the device until someone needs them.
        self._losses = torch.zeros(2, device=self._world.device)

    def run(self) -> None:
        settings = self.settings
        with contextlib.closing(self._upcoming_work()) as upcoming:
            for pending in upcoming:
                if self._out_of_patience():
                    break
                work = self._loaded(pending)
                stop, save_is_due = self._train_on(work)
                last = self.step == settings.steps
                validating = last or self.step % self.task.validate_every == 0
                if validating or self.step == 1 or self.step % settings.log_every == 0:
                    self._log()
                if validating:
                    self._validate()
                if save_is_due or self.step % settings.save_every == 0 or self.step in self._kept_steps():
                    self._save()
                self.saver.settle(wait=False)
                if stop:
                    break
        self._save()
        self.saver.settle(wait=True)
        if self.step < settings.steps and not self._out_of_patience():
            self._world.raise_first(
                StoppedError(f"Stopped and saved at step {self.step:,}. The same command continues.")
            )

    def _kept_steps(self) -> list[int]:
        return [*self.ranking.steps, *self.task.snapshots]

    def _out_of_patience(self) -> bool:
        return 0 < self.task.patience <= self.ranking.validations_since_best

    def _upcoming_work(self) -> Generator[Future[Work], None, None]:
        queue: collections.deque[Future[Work]] = collections.deque()
        loader = ThreadPoolExecutor(1)
        try:
            for step in range(self.step + 1, self.settings.steps + 1):
                queue.append(loader.submit(self._load, step))
                if len(queue) > _STEPS_AHEAD:
                    yield queue.popleft()
            yield from queue
        finally:
            loader.shutdown(cancel_futures=True)

    def _load(self, step: int) -> Work:
        work = self.task.work(step, self._world, self.token_budget)
        if self._world.device.type != "cuda":
            return work
        with torch.cuda.device(self._world.device):  # A new thread would open a context on the first GPU.
            return dataclasses.replace(work, micro_batches=[batch.pinned() for batch in work.micro_batches])

    def _loaded(self, pending: Future[Work]) -> Work:
        start = time.monotonic()
        wait([pending])
        if self.reporter:
            self.reporter.waited(time.monotonic() - start)
        try:
            return self._world.together(pending.result)
        except (GapsumError, OSError):  # All ranks come here. The steps so far are sound.
            if self.step:
                self._save()
                self.saver.settle(wait=True)
            raise

    def _train_on(self, work: Work) -> tuple[bool, bool]:
        """One optimizer step. Returns whether any rank was asked to stop, and whether it is time to save."""
        world, engine = self._world, self.engine
        overdue = time.monotonic() - self._saved_at > self.settings.save_minutes * 60
        table = world.table(
            [len(work.micro_batches), self.stop_requested(), overdue, work.predictions, *work.counts.values()]
        )
        most_passes, stop, save_is_due = table[:, :3].amax(0).long().tolist()
        predictions, *counts = table[:, 3:].sum(0).long().tolist()
        passes = max(most_passes if engine.in_lockstep else len(work.micro_batches), 1)
        self.step += 1
        # Seeding each step leaves no generator state to save.
        torch.manual_seed(derived_seed(self.settings.seed, "dropout", self.step, world.rank))
        scale = 1 / max(predictions, 1)
        self._losses[0].zero_()  # Assigning a number would wait for the GPU.
        for index in range(passes):
            batch = work.micro_batches[index] if index < len(work.micro_batches) else self.task.filler()
            self._losses += scale * engine.accumulate(batch.to(world.device), scale, last=index == passes - 1)
        if not engine.step(self.step):
            self._diverged("gradient")
        if self.reporter:
            self.reporter.count(self.step, dict(zip(work.counts, counts, strict=True)))
        return bool(stop), bool(save_is_due)

    def _finite_loss(self) -> float:
        """The last step's loss over all ranks. Stops the run if any loss so far was not finite."""
        loss, total = self._world.table(self._losses.tolist()).sum(0).tolist()
        if not math.isfinite(total):
            self._diverged("loss")
        return float(loss)

    def _diverged(self, what: str) -> None:
        self.saver.settle(wait=True)
        kept = (
            "Nothing was saved" if self.saved_step is None else f"The checkpoint of step {self.saved_step:,} is intact"
        )
        message = f"The {what} is not finite at step {self.step:,}. {kept}. Continue with a lower --learning-rate."
        self._world.raise_first(DivergedError(message))

    def _log(self) -> None:
        values = {
            "loss": self._finite_loss(),
            "learning_rate": self.engine.groups[0].schedule.rate(self.step),
            "world_size": self._world.size,
            "memory_gb": round(self._world.table([peak_memory_bytes(self._world.device)]).max().item() / 1e9, 3),
        }
        self._report(lambda reporter: reporter.log(self.step, values))

    def _validate(self) -> None:
        self._finite_loss()
        self.saver.settle(wait=True)
        with self._off_the_clock(), self.engine.evaluating() as model:
            validation = self.task.validate(model, self._world, self.token_budget)
        if not all(map(math.isfinite, validation.scores.values())):
            self._diverged("validation loss")
        if validation.criterion is not None:
            self.ranking.add(self.step, validation.criterion, self.task.keep_best)
        self._report(lambda reporter: reporter.validated(self.step, validation))

    def _save(self) -> None:
        if self.saved_step != self.step:
            self._finite_loss()
            self._report(Reporter.flush)
            with self._off_the_clock():
                self.saver.save(self.step, {"ranking": dataclasses.asdict(self.ranking)}, self._kept_steps())
            self.saved_step, self._saved_at = self.step, time.monotonic()

    def _report(self, tell: Callable[[Reporter], None]) -> None:
        self._world.together(lambda: tell(self.reporter) if self.reporter else None)

    def _off_the_clock(self) -> contextlib.AbstractContextManager[None]:
        return self.reporter.paused() if self.reporter else contextlib.nullcontext()
