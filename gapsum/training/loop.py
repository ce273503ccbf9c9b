"""The training loop, which pretraining, fine-tuning and calibration share.

`Loop.run` is the loop and `Loop.train_step` is one step. Validation, checkpointing and the divergence check follow
them. The host never waits for the step that it has just launched, so it learns each loss late; see `look_ahead.py`.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from gapsum.io import formats
from gapsum.io.models.checkpoint import Checkpoint
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.runtime.errors import DivergedError, StoppedError
from gapsum.runtime.pulse import PULSE
from gapsum.runtime.seeds import derive_seed
from gapsum.training.checkpoint.saving import CheckpointSaver
from gapsum.training.divergence import LossMonitor
from gapsum.training.engines.engine import Engine
from gapsum.training.look_ahead import STEPS_AHEAD, LookAhead, PendingStep, RankStatus, StepOutput, StepResult
from gapsum.training.reporting.reporter import Reporter
from gapsum.training.settings import TrainingSettings
from gapsum.training.task import Task
from gapsum.training.tuning.hardware import peak_memory_bytes

# The first steps after a start may compile, so the watchdog allows them more time.
_SLOW_FIRST_STEPS = 3


class Loop:
    """Trains a task's model up to `settings.steps`. Every rank runs one, and all take the same decisions."""

    def __init__(
        self,
        settings: TrainingSettings,
        task: Task,
        engine: Engine,
        budget: MicroBatchBudget,
        saver: CheckpointSaver,
        reporter: Reporter | None,
        stop_requested: Callable[[], bool],
        resume_from: Checkpoint | None,
    ) -> None:
        """Only the first rank has a `reporter`. The engine already holds the tensors of `resume_from`."""
        self.settings = settings
        self.task = task
        self.engine = engine
        self._world = engine.world
        self._budget = budget
        self._saver = saver
        self._reporter = reporter
        self._stop_requested = stop_requested

        self.step = 0  # The number of steps taken so far.
        self.best_checkpoints = BestCheckpoints()
        self._loss_monitor = LossMonitor()
        self._latest_loss = math.nan
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        if resume_from:
            self.step = self._saved_step = resume_from.step
            self._load_state_dict(resume_from.manifest["state"])

        remaining_steps = range(self.step + 1, settings.steps + 1)
        self._look_ahead = LookAhead(task, self._world, budget, remaining_steps)

    # The loop and the step

    def run(self) -> None:
        """Train to the end and save. Raise `StoppedError`, after saving, if any rank is asked to stop before that."""
        first_steady_step = self.step + _SLOW_FIRST_STEPS
        PULSE.recent_steps.clear()

        with contextlib.closing(self._look_ahead):
            # Load the first batches, and tell the other ranks their sizes.
            for _ in range(STEPS_AHEAD):
                self._send_ahead()

            while not self._is_finished():
                # While the pulse is steady, the watchdog allows the shortest time without progress.
                with PULSE.steady(self.step >= first_steady_step):
                    pending = self._receive_next_step()
                    if pending.status.wants_to_stop:
                        break
                    self._save_if_requested(pending.status)
                    output = self.train_step(pending)
                    self._send_ahead(output)

                if self._should_validate(self.step):
                    self.validate()
                if self._should_save(self.step):
                    self.save_checkpoint()

        self.save_checkpoint()
        self._process_all_results()
        self._raise_if_reporting_failed()
        self._saver.finish_save()
        if not self._is_finished():
            message = f"Stopped and saved at step {self.step:,}. The same command continues."
            self._world.raise_if_any_failed(StoppedError(message))

    def train_step(self, pending: PendingStep) -> StepOutput:
        """Launch one optimizer step. The returned tensors stay on the device, so that the host need not wait."""
        engine = self.engine
        # Load: a thread of `LookAhead` has already called `task.load_batch` for this step, so this does not wait.
        batch = pending.batch.result()
        self.step += 1
        # Seeding dropout in every step leaves no generator state to save in a checkpoint.
        torch.manual_seed(derive_seed(self.settings.seed, "dropout", self.step, self._world.rank))

        # The model returns a sum for each term of the loss. Scaling it by the term's count in the global batch, such
        # as the number of target tokens, makes the gradient the same however the batch is split.
        loss_scales = [
            term.weight * (1 / max(divisor, 1))
            for term, divisor in zip(self.task.terms, pending.global_divisors, strict=True)
        ]

        # Forward and backward: accumulate the gradients over this rank's micro-batches.
        micro_batches = self._pad_with_fillers(batch.micro_batches, pending.max_micro_batches)
        loss_sums = torch.zeros(len(loss_scales), dtype=torch.float64, device=self._world.device)
        for number, micro_batch in enumerate(micro_batches, 1):
            loss_sums += engine.forward_backward(micro_batch, loss_scales, last=number == len(micro_batches))
            PULSE.beat()  # This tells the watchdog that the rank has not stalled.

        # Reduce: sum the gradients over the ranks. Most were sent during the last backward pass. With ZeRO, a rank
        # keeps only its shard of the sum.
        engine.reduce_gradients()

        # Update: clip the gradients, run the optimizers at this step's learning rate, and zero the gradients.
        # With ZeRO, a rank updates its shard, and the engine gathers the new weights for the next forward pass.
        squared_gradient_norm = engine.step(self.step, loss_sums)

        skipped_steps = engine.guard.skipped_steps if engine.guard else loss_sums.new_zeros(())
        return StepOutput(self.step, batch, loss_sums, squared_gradient_norm, skipped_steps)

    def _pad_with_fillers(self, micro_batches: list[Any], max_on_any_rank: int) -> list[Any]:
        """Add empty micro-batches, so that this rank takes part in every collective of the step."""
        needed = max(max_on_any_rank, 1) if self.engine.needs_equal_micro_batch_counts else 1
        fillers = [self.task.filler() for _ in range(needed - len(micro_batches))]
        return [*micro_batches, *fillers]

    def _is_finished(self) -> bool:
        """Return whether the last step is taken, or validation has not improved for `task.patience` times."""
        stops_early = 0 < self.task.patience <= self.best_checkpoints.validations_since_best
        return self.step >= self.settings.steps or stops_early

    # What the ranks tell each other between the steps

    def _send_ahead(self, output: StepOutput | None = None) -> None:
        """Start sending the output of the step just launched, with this rank's plans for the step after next."""
        memory_bytes = 0
        if output and self._should_log(output.step):
            memory_bytes = peak_memory_bytes(self._world.device)
        data_wait_seconds = self._look_ahead.send(output, memory_bytes, self._rank_status)
        if self._reporter:
            self._reporter.add_data_wait(data_wait_seconds)

    def _rank_status(self) -> RankStatus:
        """Return what this rank asks of all ranks."""
        minutes_since_save = (time.monotonic() - self._saved_at) / 60
        return RankStatus(
            has_failed=self._reporting_failure() is not None,
            wants_to_stop=self._stop_requested(),
            wants_to_save=minutes_since_save > self.settings.save_minutes,
            has_flushed_checkpoint=self._saver.is_flushed,
        )

    def _receive_next_step(self) -> PendingStep:
        """Return the next step, after processing the result that came with it. Raise if any rank has failed."""
        pending = self._look_ahead.receive()
        if pending.earlier_result:
            self._process_result(pending.earlier_result)
        if pending.status.has_failed:
            self._raise_rank_failure(pending)
        return pending

    def _process_result(self, result: StepResult) -> None:
        """Check a finished step for divergence, and report it."""
        self._check_step_for_divergence(result)
        PULSE.recent_steps.append(result.seconds)
        if self._reporter:
            self._reporter.report_step(result, log=self._should_log(result.step))

    def _process_all_results(self) -> None:
        """Wait for every step that was launched, and process the results."""
        for result in self._look_ahead.wait_for_results():
            self._process_result(result)

    def _should_log(self, step: int) -> bool:
        return step == 1 or step % self.settings.log_every == 0 or self._should_validate(step)

    def _reporting_failure(self) -> Exception | None:
        return self._reporter.failure if self._reporter else None

    def _raise_if_reporting_failed(self) -> None:
        """Raise on all ranks if the first could not write its metrics."""
        self._world.raise_if_any_failed(self._reporting_failure())

    def _raise_rank_failure(self, pending: PendingStep) -> None:
        """Raise on all ranks because one could not write the metrics or load its batch.

        A batch that cannot be loaded does not spoil the steps before it, so those are saved first.
        """
        self._process_all_results()
        self._raise_if_reporting_failed()
        try:
            self._world.run_on_all_ranks(pending.batch.result)
        finally:
            if self.step:
                self.save_checkpoint()
                self._saver.finish_save()

    # Validation

    def _should_validate(self, step: int) -> bool:
        return step == self.settings.steps or step % self.task.validate_every == 0

    def validate(self) -> None:
        """Run the task's validation, rank this step among the best checkpoints, and report the scores."""
        self._process_all_results()
        self._raise_if_reporting_failed()
        self._saver.finish_save()

        with self.engine.model_for_evaluation() as model:
            validation = self.task.validate(model, self._world, MicroBatchBudget(self._budget.tokens))

        self._check_validation_for_divergence(validation.scores)
        if validation.criterion is not None:
            self.best_checkpoints.add(self.step, validation.criterion, self.task.keep_best)
        if self._reporter:
            self._reporter.report_validation(self.step, validation)
        self._raise_if_reporting_failed()
        self._look_ahead.restart_step_timer()

    # Checkpointing

    def _should_save(self, step: int) -> bool:
        return step % self.settings.save_every == 0 or step in self._protected_steps()

    def _protected_steps(self) -> list[int]:
        """Return the steps whose checkpoints stay, however old they become."""
        return [*self.best_checkpoints.steps, *self.task.snapshots]

    def _save_if_requested(self, status: RankStatus) -> None:
        """Save if `--save-minutes` have passed on any rank, or finish a save that all ranks have flushed."""
        if status.wants_to_save:
            self.save_checkpoint()
        elif status.has_flushed_checkpoint:
            self._saver.finish_save()

    def save_checkpoint(self) -> None:
        """Start saving the current step, unless it is saved. The files are flushed while training continues."""
        if self._saved_step == self.step:
            return
        self._process_all_results()  # A step that has diverged must not be saved.
        if self._reporter:
            self._reporter.flush()
        self._raise_if_reporting_failed()

        self._saver.start_save(self.step, self._state_dict(), self._protected_steps(), self._loss_monitor.rollback_step)

        self._saved_step = self.step
        self._saved_at = time.monotonic()
        self._look_ahead.cancel_save_requests()
        self._look_ahead.restart_step_timer()

    def _state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint stores beside the weights and the optimizer state."""
        guard = self.engine.guard
        return {
            "ranking": formats.RANKING.dump(self.best_checkpoints),
            "watch": formats.LOSS_WATCH.dump(self._loss_monitor),
            "guard": guard.state_dict() if guard else None,
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_checkpoints = formats.RANKING.load(BestCheckpoints, state["ranking"])
        self._loss_monitor = formats.LOSS_WATCH.load(LossMonitor, state["watch"])
        if self.engine.guard and state["guard"]:
            self.engine.guard.load_state_dict(state["guard"])

    # The divergence check

    def _check_step_for_divergence(self, result: StepResult) -> None:
        """Raise if the step's loss or gradient is not finite, or the loss has been far too high for many steps."""
        if not math.isfinite(result.loss):
            self._raise_diverged(f"The loss is not finite at step {result.step:,}")
        if not math.isfinite(result.gradient_norm):
            self._raise_diverged(f"The gradient is not finite at step {result.step:,}")
        self._loss_monitor.add(result.step, result.loss)
        self._latest_loss = result.loss
        if self.settings.stop_on_blow_up and self._loss_monitor.has_blown_up():
            self._raise_blown_up(result.step)

    def _check_validation_for_divergence(self, scores: dict[str, float]) -> None:
        """Raise if a score is not finite, or the run would end in the middle of a spike of the loss."""
        if not all(math.isfinite(score) for score in scores.values()):
            self._raise_diverged(f"The validation loss is not finite at step {self.step:,}")
        settings, validation_loss = self.settings, scores.get("validation_loss")
        checks_final_weights = settings.stop_on_blow_up and self.step == settings.steps
        if checks_final_weights and self._loss_monitor.ends_in_a_spike(settings.batch_size, validation_loss):
            self._raise_blown_up(self.step)
        self._loss_monitor.validation_loss = validation_loss

    def _raise_blown_up(self, step: int) -> None:
        rise = f"from about {self._loss_monitor.lowest_loss:.2g} to {self._latest_loss:.3g}"
        other_remedy = ", or if the data explains that, with --no-stop-on-blow-up"
        self._raise_diverged(f"The loss has blown up, {rise} at step {step:,}", other_remedy)

    @PULSE.steady(False)
    def _raise_diverged(self, cause: str, other_remedy: str = "") -> None:
        """Remove the checkpoints made since the loss began to rise, and raise on all ranks."""
        self._saver.finish_save()
        kept_step = self._saver.roll_back(self._loss_monitor.rollback_step)
        if kept_step is None:
            outcome = "There is no checkpoint from before that"
        else:
            outcome = f"The checkpoint of step {kept_step:,} is kept"
        message = f"{cause}. {outcome}. Continue with a lower --learning-rate{other_remedy}."
        self._world.raise_if_any_failed(DivergedError(message))


@dataclass
class BestCheckpoints:
    """The steps with the best validations so far. Their checkpoints are kept, and tested at the end."""

    # Pairs of [criterion, step]. The lowest criterion is first, and on a tie the earlier step.
    best: list[list[float]] = field(default_factory=list)
    validations_since_best: int = 0

    @property
    def steps(self) -> list[int]:
        """The steps, from the best down."""
        return [int(step) for _, step in self.best]

    def criterion_at(self, step: int) -> float | None:
        """Return the validation criterion of a step, or None if the step is not among the best."""
        return next((criterion for criterion, best_step in self.best if best_step == step), None)

    def add(self, step: int, criterion: float, keep: int) -> None:
        """Record a validation, and forget all but the `keep` best."""
        self.best = sorted([*self.best, [criterion, step]])[:keep]
        if self.best and self.steps[0] == step:
            self.validations_since_best = 0
        else:
            self.validations_since_best += 1
