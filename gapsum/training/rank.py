"""What each process of a training job does: set up, restore, tune, train, test and finish."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Callable, Generator, Iterator, Sequence

import torch
from torch import nn

from gapsum.commands.settings import setting_values
from gapsum.io import storage
from gapsum.io.folder import log_path, own_folder, stacks_folder
from gapsum.io.mirror import Mirror, logging_to
from gapsum.io.models.checkpoint import Checkpoint, remove_unfinished_checkpoints
from gapsum.io.models.model_source import ADAPTER_FOLDER
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.checkpoints.copies import remove_copied_weights
from gapsum.model.checkpoints.template import template_folder
from gapsum.model.ops import attention
from gapsum.runtime.errors import DivergedError, GapsumError, JobFailedError
from gapsum.runtime.progress import Progress, say, warn
from gapsum.runtime.seeds import derive_seed
from gapsum.runtime.signals import handling_stop_signals
from gapsum.training.branching.record import schedule_of
from gapsum.training.checkpoint.exporting import SnapshotWriter, export_model, export_template
from gapsum.training.checkpoint.saving import (
    CheckpointSaver,
    find_newest_intact,
    load_checkpoint,
    open_if_intact,
    weight_names,
)
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.watchdog import watching_for_stalls
from gapsum.training.distributed.world import World, connect_ranks
from gapsum.training.engines.engine import Engine
from gapsum.training.engines.zero import build_engine
from gapsum.training.job import TrainingJob
from gapsum.training.loop import Loop
from gapsum.training.optim.guard import GradientGuard
from gapsum.training.optim.schedules import InverseSqrtSchedule, LearningRateSchedule, build_schedule, chain_segments
from gapsum.training.reporting.metrics import MetricsWriter
from gapsum.training.reporting.reporter import Reporter
from gapsum.training.resume import record_start, require_untrained
from gapsum.training.run import RunFolder
from gapsum.training.tuning.hardware import detect_layout, peak_flops
from gapsum.training.tuning.micro_batch import MicroBatchSizer
from gapsum.training.tuning.tuner import Tuner


def train_as_rank(job: TrainingJob, rank_info: RankInfo) -> None:
    """Take a run from its newest checkpoint, or from the start, to its exported model. Every rank calls this."""
    uses_deepspeed = job.settings._lowest_zero_stage(rank_info.size) > 0
    with (
        _listening_for_stop_signals() as stop_requested,
        connect_ranks(rank_info, needs_group=uses_deepspeed) as world,
        contextlib.ExitStack() as cleanup,
    ):
        # Set up: claim the run's folder, make the task, and find the checkpoint to resume from.
        rank = _TrainingRank(job, world, stop_requested, cleanup)

        with rank.recording_failures():
            # Restore: build the model and the optimizers, and load the checkpoint into them.
            engine = rank.restore()
            # Tune: choose the fast paths and the size of a micro-batch.
            budget = rank.tune(engine)
            # Train: run the loop, which also validates, saves, and writes the snapshots.
            loop = rank.train(engine, budget)
            # Test: score the best checkpoints.
            best_checkpoint = rank.test(loop)

        # Finish: export the best model, and mark the run as finished.
        world.run_on_first_rank(lambda: rank.finish(loop, best_checkpoint))


class _TrainingRank:
    """The phases of `train_as_rank`, and what they share. All ranks must call each, except for `finish`."""

    # Set up

    def __init__(
        self, job: TrainingJob, world: World, stop_requested: Callable[[], bool], cleanup: contextlib.ExitStack
    ) -> None:
        """Set the run up. `cleanup` releases what this rank holds when the job ends."""
        self._job = job
        self._settings = job.settings
        self._world = world
        self._stop_requested = stop_requested
        self._cleanup = cleanup

        self._claim_folder()
        self._start_watchdog()
        self._run = world.run_on_first_rank(lambda: _prepare_folder(job))

        self._task = world.run_on_all_ranks(lambda: job.make_task(self._run))
        self._task.prepare(world, stop_requested)
        world.run_on_first_rank(self._task.introduce)

        self._layout = detect_layout(self._settings, world, self._task.footprint)
        self._sizer = MicroBatchSizer(self._run, self._layout, self._settings.micro_batch_tokens)
        self._micro_batch_tokens = world.run_on_first_rank(lambda: self._sizer.initial_tokens(self._task.footprint))
        self._tuner: Tuner | None = None
        self._is_tuned = False

        self._checkpoint = find_newest_intact(self._run.checkpoints, world)
        if self._checkpoint is None:
            world.run_on_first_rank(lambda: require_untrained(self._run))
        self._start_step = self._checkpoint.step if self._checkpoint else 0

        # With --steps 0, a run that has begun finishes where it stands.
        self._finishes_early = self._run.has_begun and self._settings.steps == 0
        snapshot_steps = [step for step in self._task.snapshots if self._settings.steps or step <= self._start_step]
        self._snapshots = SnapshotWriter(self._run, snapshot_steps, uses_lora=bool(self._settings.lora))
        cleanup.callback(self._snapshots.wait)

    def _claim_folder(self) -> None:
        """Keep other jobs out of the run's folder, and copy the first rank's messages to its log."""
        world, folder = self._world, self._settings.out
        world.run_on_first_rank(lambda: self._cleanup.enter_context(own_folder(folder)))
        world.run_on_first_rank(lambda: self._cleanup.enter_context(_keeping_log(folder)))

    def _start_watchdog(self) -> None:
        """Start the thread that ends the job if it stalls."""
        world, folder = self._world, self._settings.out
        world.run_on_first_rank(lambda: storage.remove(stacks_folder(folder)))
        hosts = world.gather(os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        self._cleanup.enter_context(watching_for_stalls(folder, self._settings.stall_minutes, world.rank, hosts))

    @contextlib.contextmanager
    def recording_failures(self) -> Iterator[None]:
        """Store in the run's folder what the next start must know of a divergence or of too little memory."""
        try:
            yield
        except DivergedError:  # Only one rank raises this class.
            self._run.reload()
            self._run.save(diverged=True)
            self._snapshots.wait()
            self._snapshots.remove_rolled_back()
            raise
        except torch.OutOfMemoryError as error:
            tokens = self._tuner.tokens_in_use if self._tuner else None
            raise self._sizer.record_out_of_memory(tokens, after_tuning=self._is_tuned) from error

    # Restore

    def restore(self) -> Engine:
        """Return an engine with the model and its optimizers, as the checkpoint has them if there is one."""
        checkpoint = self._checkpoint
        if checkpoint and checkpoint.manifest["tokenizer_fingerprint"] != self._task.tokenizer_fingerprint:
            message = f"{checkpoint.folder} was trained with another tokenizer than this run's."
            self._world.raise_if_any_failed(GapsumError(message))

        engine = self._build_engine()
        if checkpoint:
            load_checkpoint(engine, checkpoint)
        self._cleanup.callback(engine.close)
        self._record_start()
        self._world.run_on_first_rank(
            lambda: export_template(self._job, self._task, weight_names(engine), template_folder(self._run.path))
        )
        return engine

    def _build_engine(self) -> Engine:
        """Build the task's model and parameter groups, and return an engine with an optimizer for each group."""
        settings, task, world = self._settings, self._task, self._world
        torch.manual_seed(derive_seed(settings.seed, "weights"))
        model = world.run_on_all_ranks(lambda: task.build_model(resuming=self._checkpoint is not None))
        model.train()
        groups = [
            dataclasses.replace(group, schedule=self._resolve_schedule(group.schedule))
            for group in task.parameter_groups(model)
        ]
        # The layout brings the ZeRO stage, the precision and the name of the optimizer.
        engine = build_engine(model, groups, world, self._layout, settings.weight_decay)
        if settings.clip_norm or settings.skip_spikes:
            engine.guard = GradientGuard(settings.clip_norm, settings.skip_spikes, world.device)
        return engine

    def _resolve_schedule(self, task_schedule: LearningRateSchedule) -> LearningRateSchedule:
        """Return the schedule that a parameter group follows, given the one that its task proposes."""
        return chain_segments(schedule_of(self._run, vars(self._settings)), task_schedule)

    def _record_start(self) -> None:
        """Store this start's settings in `config.json`. From here on, the run is bound to its identity."""
        job, settings = self._job, setting_values(self._settings)
        if self._finishes_early:  # The run keeps its plan, so that `--out RUN` alone takes it on to the planned end.
            settings |= {
                name: self._run.settings[name] for name in ("steps", "snapshots") if name in self._run.settings
            }
        elif self._world.is_first_rank:
            self._warn_if_schedule_changed()
        self._world.run_on_first_rank(lambda: record_start(self._run, job.command, job.identity, settings))

    def _warn_if_schedule_changed(self) -> None:
        """Warn if another `--steps` makes the learning rate jump, as when a run that was decaying is extended."""
        settings, step = self._settings, self._start_step
        earlier_steps = self._run.settings["steps"]
        earlier_schedule = build_schedule(
            settings.schedule, InverseSqrtSchedule(1.0), earlier_steps, settings.cool_down_steps
        )
        schedule = build_schedule(settings.schedule, InverseSqrtSchedule(1.0), settings.steps, settings.cool_down_steps)
        if step and earlier_schedule.learning_rate(step) != schedule.learning_rate(step):
            warn(
                f"The learning rate was falling towards step {earlier_steps:,}. "
                f"It now follows a schedule of {settings.steps:,} steps."
            )

    # Tune

    def tune(self, engine: Engine) -> MicroBatchBudget:
        """Switch on the fast paths that work here, and return how large a micro-batch may be."""
        # The tuner may activate FlashAttention 3 for the whole process.
        self._cleanup.callback(attention.deactivate_flash_attention_3)
        self._tuner = tuner = Tuner(engine, self._task, self._settings, self._micro_batch_tokens)
        if self._start_step < self._settings.steps:
            tuner.tune()
        self._is_tuned = True
        if tuner.was_halved:
            self._world.run_on_first_rank(lambda: self._sizer.store_limit(tuner.budget.tokens))
        if self._world.is_first_rank:
            say(self._describe_start(tuner))
        return tuner.budget

    def _describe_start(self, tuner: Tuner) -> str:
        """Return the line that tells the user how the run is laid out on the hardware."""
        layout, shape = self._layout, tuner.budget.shape
        start = f"Resuming at step {self._start_step:,}" if self._checkpoint else "Starting"
        device = "GPU" if layout.device == "cuda" else "CPU"
        ranks = "rank" if layout.ranks == 1 else "ranks"
        tokens = f"{shape.source:,} + {shape.target:,}" if shape else f"{tuner.budget.tokens:,}"
        parts = [
            f"{self._task.footprint.parameters:,} parameters on {layout.ranks} {device} {ranks}",
            f"ZeRO stage {layout.zero_stage}",
            "bf16" if layout.bf16 else "fp32",
            f"micro-batches of {tokens} tokens",
        ]
        if tuner.used_paths:
            parts.append(f"with {', '.join(tuner.used_paths)}")
        return f"{start}: {', '.join(parts)}"

    # Train

    def train(self, engine: Engine, budget: MicroBatchBudget) -> Loop:
        """Run the training loop to its end, and return it."""
        settings, task, world = self._settings, self._task, self._world
        total_peak_flops = world.gather_numbers([peak_flops(world.device, self._layout.bf16)]).sum().item()
        with contextlib.ExitStack() as open_outputs:
            reporter = world.run_on_all_ranks(lambda: self._open_reporter(engine, total_peak_flops, open_outputs))
            saver = CheckpointSaver(
                engine,
                self._run.checkpoints,
                task.tokenizer_fingerprint,
                settings.keep_checkpoints,
                self._snapshots.start,
            )
            world.run_on_first_rank(self._snapshots.start_missing)
            loop = Loop(settings, task, engine, budget, saver, reporter, self._stop_requested, self._checkpoint)
            loop.run()
        world.run_on_first_rank(self._snapshots.wait)
        world.run_on_first_rank(self._snapshots.write_missing)
        return loop

    def _open_reporter(
        self, engine: Engine, total_peak_flops: float, open_outputs: contextlib.ExitStack
    ) -> Reporter | None:
        """Return a reporter on the first rank, and None on the others. `open_outputs` closes its files."""
        if not self._world.is_first_rank:
            return None
        settings, step = self._settings, self._start_step
        metrics = open_outputs.enter_context(MetricsWriter(self._run, step))
        progress = open_outputs.enter_context(Progress(self._job.command, settings.steps, "steps", done=step))
        return Reporter(metrics, progress, settings, self._task, engine.groups, self._world.size, total_peak_flops)

    # Test

    def test(self, loop: Loop) -> Checkpoint:
        """Let the task test the best checkpoints, and return the very best."""
        checkpoints = self._checkpoints_to_test(loop)
        # If the generator were left open, gradients would stay switched off for whatever this process does next.
        with contextlib.closing(_load_in_turn(checkpoints, loop.engine, loaded_step=loop.step)) as models:
            self._task.test(models, self._world, self._stop_requested)
        return checkpoints[0]

    def _checkpoints_to_test(self, loop: Loop) -> list[Checkpoint]:
        """Return the best checkpoints that are intact, from the best down, or else the last checkpoint."""
        folder, world = self._run.checkpoints, self._world
        checkpoints = []
        for step in loop.best_checkpoints.steps:
            if checkpoint := open_if_intact(folder, step, world):
                checkpoints.append(checkpoint)
            elif world.is_first_rank:
                warn(f"The checkpoint of step {step:,}, one of the best, is damaged or gone, so it is skipped.")
        if checkpoints:
            return checkpoints
        last = open_if_intact(folder, loop.step, world)
        if last is None:
            world.raise_if_any_failed(
                JobFailedError(f"The checkpoint just written to {folder} does not read back whole.")
            )
        assert last
        return [last]

    # Finish

    def finish(self, loop: Loop, checkpoint: Checkpoint) -> None:
        """Export the checkpoint as the run's result, and mark the run as finished. Only the first rank calls this."""
        run, keep_weights = self._run, self._job.keep_weights
        exports_model = keep_weights != "none"
        result_folder = None
        if self._settings.lora:
            export_model(self._job, self._task, checkpoint.weights(), checkpoint.step, run.adapter)
            result_folder = run.adapter
        if exports_model:
            export_model(self._job, self._task, checkpoint.weights(), checkpoint.step, run.model)
            result_folder = run.model

        criterion = loop.best_checkpoints.criterion_at(checkpoint.step)
        best = None if criterion is None else {"step": checkpoint.step, "criterion": criterion}
        run.save(
            finished_steps=loop.step,
            validations_since_best=loop.best_checkpoints.validations_since_best,
            best=best,
            exported=exports_model,
        )
        if keep_weights != "all":
            storage.remove(run.checkpoints)
            storage.remove(template_folder(run.path))
            if not self._settings.lora:  # An adapter needs the model that it builds on.
                remove_copied_weights(run.path)

        reason = ", since validation had stopped improving" if loop.step < self._settings.steps else ""
        message = f"Finished at step {loop.step:,}{reason}."
        if result_folder:
            model = f"The best model, of step {checkpoint.step:,}," if best else "The model"
            message += f" {model} is in {result_folder}"
        say(message)


@contextlib.contextmanager
def _listening_for_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether this process has received a signal to stop."""
    received_signals: list[int] = []
    with handling_stop_signals(received_signals.append):
        yield lambda: bool(received_signals)


@contextlib.contextmanager
def _keeping_log(folder: str) -> Iterator[None]:
    """Copy this process's messages to the log in the run's folder."""
    with Mirror(log_path(folder)) as log, logging_to(log.local_path):
        yield


def _prepare_folder(job: TrainingJob) -> RunFolder:
    """Check that the job may use its folder, remove what killed jobs have left there, and begin a new run's files."""
    run = job.open_folder()
    remove_unfinished_checkpoints(run.checkpoints)
    for name in ("model", ADAPTER_FOLDER, "eval", "snapshots", "tokenizer"):
        storage.remove_partial_files(storage.join(run.path, name), deep=True)
    if not run.has_begun:
        job.create_run(run)
    job.store_plan(run)
    return run


def _load_in_turn(
    checkpoints: Sequence[Checkpoint], engine: Engine, loaded_step: int
) -> Generator[tuple[int, nn.Module], None, None]:
    """Yield each checkpoint's step and model. `loaded_step` is the step whose weights the engine holds at first."""
    for checkpoint in checkpoints:
        if checkpoint.step != loaded_step:
            load_checkpoint(engine, checkpoint)
            loaded_step = checkpoint.step
        with engine.model_for_evaluation() as model:
            yield checkpoint.step, model
