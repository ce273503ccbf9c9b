"""One rank's life: join the others, set up or resume, train, export."""

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import nn

from gapsum.commands.settings import values_of
from gapsum.io import formats, storage
from gapsum.io.folder import log_path, owned, stacks_folder
from gapsum.io.log import logging_to
from gapsum.io.mirror import Mirror
from gapsum.io.model_source import ADAPTER
from gapsum.model.memory import HardwareLayout
from gapsum.model.ops import attention
from gapsum.runtime.errors import DivergedError, GapsumError, JobFailedError
from gapsum.runtime.progress import say, warn
from gapsum.runtime.seeds import derived_seed
from gapsum.runtime.signals import handling_stop_signals
from gapsum.training.branch import checked_origin, copy_origin, schedule_of
from gapsum.training.card import write_card
from gapsum.training.checkpoint.folder import Checkpoint, remove_unfinished
from gapsum.training.checkpoint.ranking import Ranking
from gapsum.training.checkpoint.saving import Saver, intact, newest_intact, restore
from gapsum.training.description import JobDescription
from gapsum.training.distributed.launch import Place
from gapsum.training.distributed.watchdog import watching
from gapsum.training.distributed.world import World, joined
from gapsum.training.divergence import LossWatch
from gapsum.training.engines.engine import Engine
from gapsum.training.engines.zero import engine_for
from gapsum.training.loop import Loop
from gapsum.training.optim.guard import Guard
from gapsum.training.optim.schedules import InverseSqrt, named_schedule
from gapsum.training.reporter import Reporter
from gapsum.training.resume import missing_snapshots, record_start, require_untrained
from gapsum.training.run import RunFolder, note_optimizer, snapshot_folder
from gapsum.training.settings import TrainingSettings
from gapsum.training.task import Task
from gapsum.training.tuning.hardware import layout_of, peak_flops
from gapsum.training.tuning.micro_batch import MicroBatch
from gapsum.training.tuning.tuner import Tuner


def train_as_rank(job: JobDescription, place: Place) -> None:
    settings = job.settings
    stage = settings._stage_on(place.size)
    signals: list[int] = []
    must_stop = functools.partial(bool, signals)
    with handling_stop_signals(signals.append), joined(place, stage > 0) as world, contextlib.ExitStack() as stack:
        world.on_first(lambda: stack.enter_context(owned(settings.out)))
        world.on_first(lambda: stack.enter_context(_keeping_log(settings.out)))
        world.on_first(lambda: storage.remove(stacks_folder(settings.out)))
        hosts = world.gather(os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        stack.enter_context(watching(settings.out, settings.stall_minutes, world.rank, hosts))
        run = world.on_first(lambda: _prepared_folder(job))
        task = world.together(lambda: job.make_task(run))
        task.prepare(world, must_stop)
        world.on_first(task.introduce)
        layout = layout_of(settings, world, task.footprint)
        micro_batch = MicroBatch(run, layout, settings.micro_batch_tokens)
        tokens, tuner, is_tuned = world.on_first(lambda: micro_batch.tokens(task.footprint)), None, False
        checkpoint = newest_intact(run.checkpoints, world)
        if checkpoint is None:
            world.on_first(lambda: require_untrained(run))
        try:
            engine = _engine(settings, task, run, world, layout, checkpoint)
            stack.callback(engine.close)
            stack.callback(attention.deactivate_flash_attention_3)
            step, saved_step = (checkpoint.step, checkpoint.step) if checkpoint else (0, None)
            if world.is_first:
                _warn_of_a_moved_end(settings, run, step)
            world.on_first(lambda: record_start(run, job.command, job.identity, values_of(settings)))
            tuner = Tuner(engine, task, settings, tokens)
            if step < settings.steps:
                tuner.tune()
            is_tuned = True
            if tuner.was_halved:
                world.on_first(lambda: micro_batch.limit_to(tuner.budget.tokens))
            if world.is_first:
                say(_announcement(task, layout, tuner, saved_step))
            peak = world.gather_numbers([peak_flops(world.device, layout.bf16)]).sum().item()
            with contextlib.ExitStack() as reporting:
                reporter = world.together(
                    lambda: (
                        Reporter(run, job.command, step, settings.steps, peak, reporting) if world.is_first else None
                    )
                )
                saver = Saver(engine, run.checkpoints, task.tokenizer_fingerprint, settings.keep_checkpoints)
                state = checkpoint.manifest["state"] if checkpoint else {}
                ranking = formats.RANKING.load(Ranking, state.get("ranking", {}))
                watch = formats.LOSS_WATCH.load(LossWatch, state["watch"]) if "watch" in state else LossWatch(step)
                loop = Loop(
                    settings, task, engine, saver, reporter, tuner.budget, must_stop, step, saved_step, ranking, watch
                )
                loop.run()
            _export_snapshots(job, loop, run, world)
            chosen = _chosen_checkpoints(run, loop, world)
            # Left open, it would keep gradients switched off for whatever this process does next.
            with contextlib.closing(_models_of(chosen, engine, loop.step)) as models:
                task.test(models, world, must_stop)
        except DivergedError:  # One rank raises it.
            run.reload()
            run.save(diverged=True)
            raise
        except torch.OutOfMemoryError as error:
            tried = min(tuner.tried_tokens, tuner.budget.tokens) if tuner else None
            raise micro_batch.out_of_memory(tried, late=is_tuned) from error
        world.on_first(lambda: _finish(job, run, loop, chosen[0]))


@contextlib.contextmanager
def _keeping_log(folder: str) -> Iterator[None]:
    with Mirror(log_path(folder)) as log, logging_to(log.local_path):
        yield


def _prepared_folder(job: JobDescription) -> RunFolder:
    run = job.checked_folder()
    remove_unfinished(run.checkpoints)
    for name in ("model", ADAPTER, "eval", "snapshots", "tokenizer"):
        storage.remove_partial_files(storage.join(run.path, name), deep=True)
    if not run.has_begun:
        run.config = {}
        run.save(command=job.command, settings=values_of(job.settings), finished_steps=None)
        if job.settings.cool_down_from:
            copy_origin(*checked_origin(job.settings.cool_down_from, job.command, job.identity), run)
    if job.prepare:
        job.prepare(run)
    return run


def _engine(
    settings: TrainingSettings,
    task: Task,
    run: RunFolder,
    world: World,
    layout: HardwareLayout,
    checkpoint: Checkpoint | None,
) -> Engine:
    if checkpoint and checkpoint.manifest["tokenizer_fingerprint"] != task.tokenizer_fingerprint:
        world.raise_first(GapsumError(f"{checkpoint.folder} was trained with another tokenizer than this run's."))
    torch.manual_seed(derived_seed(settings.seed, "weights"))
    model = world.together(lambda: task.build_model(resuming=checkpoint is not None)).train()
    groups = [dataclasses.replace(it, schedule=schedule_of(settings, run, it.schedule)) for it in task.groups(model)]
    engine = engine_for(model, groups, world, layout, settings.weight_decay)
    if settings.clip_norm or settings.skip_spikes:
        state = checkpoint.manifest["state"].get("guard", {}) if checkpoint else {}
        engine.guard = Guard(settings.clip_norm, settings.skip_spikes, world.device, state)
    if checkpoint:
        restore(engine, checkpoint)
    return engine


def _warn_of_a_moved_end(settings: TrainingSettings, run: RunFolder, step: int) -> None:
    earlier, usual = run.settings["steps"], InverseSqrt(1.0)
    was, now = (
        named_schedule(settings.schedule, usual, it, settings.cool_down_steps) for it in (earlier, settings.steps)
    )
    if step and was.rate(step) != now.rate(step):
        warn(f"The rate was falling towards step {earlier:,}. It now follows a schedule of {settings.steps:,} steps.")


def _announcement(task: Task, layout: HardwareLayout, tuner: Tuner, step: int | None) -> str:
    ranks = f"{layout.ranks} {'GPU' if layout.device == 'cuda' else 'CPU'} rank{'s' * (layout.ranks > 1)}"
    shape, used = tuner.budget.shape, [path for path, problem in tuner.paths.items() if not problem]
    start = "Starting" if step is None else f"Resuming at step {step:,}"
    size = f"{shape.source:,} + {shape.target:,}" if shape else f"{tuner.budget.tokens:,}"
    return (
        f"{start}: {task.footprint.parameters:,} parameters on {ranks}, "
        f"ZeRO stage {layout.zero_stage}, {'bf16' if layout.bf16 else 'fp32'}, micro-batches of {size} tokens"
    ) + (f", with {', '.join(used)}" if used else "")


def _export(job: JobDescription, loop: Loop, checkpoint: Checkpoint, folder: str) -> None:
    write_card(job, loop.task, checkpoint.step, folder)
    note_optimizer(folder, loop.settings.optimizer)
    loop.task.export(checkpoint.weights(), folder)


def _export_snapshots(job: JobDescription, loop: Loop, run: RunFolder, world: World) -> None:
    for step in world.on_first(lambda: missing_snapshots(run, loop.task.snapshots)):
        if checkpoint := intact(run.checkpoints, step, world):
            folder = snapshot_folder(run.path, step)
            world.on_first(lambda: _export(job, loop, checkpoint, folder))  # noqa: B023
        elif world.is_first:
            warn(f"There is no snapshot of step {step:,}, since its checkpoint is damaged or gone.")


def _chosen_checkpoints(run: RunFolder, loop: Loop, world: World) -> list[Checkpoint]:
    """The best that are intact, or else the last."""
    chosen = []
    for step in loop.ranking.steps:
        if checkpoint := intact(run.checkpoints, step, world):
            chosen.append(checkpoint)
        elif world.is_first:
            warn(f"The checkpoint of step {step:,}, one of the best, is damaged or gone, and is passed over.")
    if not chosen and (last := intact(run.checkpoints, loop.step, world)):
        chosen.append(last)
    if not chosen:
        world.raise_first(JobFailedError(f"The checkpoint just written to {run.checkpoints} does not read back whole."))
    return chosen


def _models_of(
    checkpoints: Sequence[Checkpoint], engine: Engine, loaded_step: int
) -> Generator[tuple[int, nn.Module], None, None]:
    for checkpoint in checkpoints:
        if checkpoint.step != loaded_step:
            restore(engine, checkpoint)
            loaded_step = checkpoint.step
        with engine.evaluating() as model:
            yield checkpoint.step, model


def _finish(job: JobDescription, run: RunFolder, loop: Loop, chosen: Checkpoint) -> None:
    exported = job.keep_weights != "none"
    if job.settings.lora:
        _export(job, loop, chosen, run.adapter)
    if exported:
        _export(job, loop, chosen, run.model)
    best = next(({"step": chosen.step, "criterion": c} for c, step in loop.ranking.best if step == chosen.step), None)
    stale = loop.ranking.validations_since_best
    run.save(finished_steps=loop.step, validations_since_best=stale, best=best, exported=exported)
    if job.keep_weights != "all":
        storage.remove(run.checkpoints)
    early = ", since validation had stopped improving" if loop.step < job.settings.steps else ""
    kept = run.model if exported else run.adapter
    which = f"The best model, of step {chosen.step:,}," if best else "The model"
    say(f"Finished at step {loop.step:,}{early}." + (f" {which} is in {kept}" if exported or job.settings.lora else ""))
