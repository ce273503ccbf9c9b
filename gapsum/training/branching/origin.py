"""Finds the checkpoint that a branch starts from, and copies it into the branch's folder."""

import copy
import json
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from gapsum.io import formats, storage
from gapsum.io.folder import JOBS_FOLDER
from gapsum.io.models.checkpoint import Checkpoint, checkpoint_folder, finished_steps, write_manifest
from gapsum.io.models.checkpoint_readers import holding
from gapsum.io.tensor_file import checksum
from gapsum.model.checkpoints.source import run_and_step
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import say, warn
from gapsum.training.divergence import LossMonitor
from gapsum.training.run import RunFolder, read_metrics
from gapsum.training.settings import TrainingSettings

# This part of a copied checkpoint is listed last, so its tensors take the place of those with the same names.
_REPLACEMENTS_PART = "part-replacements.safetensors"
_KEEP_IT = "--snapshots or a higher --keep-checkpoints keeps a checkpoint for longer."


def origin_run(checkpoint: str) -> RunFolder:
    """Return the run that holds the checkpoint RUN/checkpoints/step-N."""
    run, _ = _run_and_step(checkpoint)
    return RunFolder(run)


def origin_step(checkpoint: str) -> int:
    """Return the step of the checkpoint RUN/checkpoints/step-N."""
    _, step = _run_and_step(checkpoint)
    return step


def _run_and_step(checkpoint: str) -> tuple[str, int]:
    parts = run_and_step(checkpoint)
    assert parts, "The settings have checked the path."
    return parts


def cool_down_end(checkpoint: str, cool_down_steps: int | None) -> int:
    """Return the step at which a cool-down ends. By default the cool-down is a fifth of all steps."""
    step = origin_step(checkpoint)
    return step + (cool_down_steps or max(step // 4, 1))


@dataclass(frozen=True)
class Origin:
    """The run and the checkpoint that a branch starts from. Both may be the copies that `reserve_origin` made."""

    run: RunFolder
    checkpoint: Checkpoint

    @property
    def step(self) -> int:
        """The last step that the branch shares with its origin."""
        return self.checkpoint.step


def find_origin_run(settings: TrainingSettings, command: str) -> RunFolder:
    """Return the run that these settings branch from, which need not have reached the checkpoint yet."""
    assert settings._origin_checkpoint
    if reserved := _reserved_origin(settings):
        return reserved.run
    run = origin_run(settings._origin_checkpoint)
    if run.exists and run.command != command:
        raise GapsumError(f"{run.path} is not a run of `gapsum {command}`.")
    if not run.has_begun:
        raise MissingInputError(f"There is no run in {run.path} that has begun, so none to branch from.", run.path)
    return run


def open_origin(settings: TrainingSettings, command: str) -> Origin:
    """Return the run and the checkpoint that these settings branch from, or raise if that checkpoint is not there."""
    assert settings._origin_checkpoint
    run, step = find_origin_run(settings, command), origin_step(settings._origin_checkpoint)
    if checkpoint := Checkpoint.at(run.checkpoints, step):
        return Origin(run, checkpoint)

    kept_steps = [kept for kept in finished_steps(run.checkpoints) if kept != step]
    message = f"{run.path} has no checkpoint of step {step}. It has: {', '.join(map(str, kept_steps)) or 'none'}."
    if max(kept_steps, default=0) < step:  # An earlier stage of a recipe may have yet to get there.
        raise MissingInputError(message, settings._origin_checkpoint)
    raise GapsumError(f"{message} {_KEEP_IT}")


# Copying


def copy_origin(
    origin: Origin, run: RunFolder, *, is_same_loss: bool, new_tensors: Mapping[str, NDArray[np.float32]]
) -> None:
    """Give a run that has not begun the origin's plan, tokenizer, metrics and checkpoint, so that it needs it no more.

    `is_same_loss` says that the data, the objective and the batch stay. `new_tensors` replace stored ones by name.
    """
    say(f"Branching from {origin.checkpoint.folder}")
    _copy_files(origin, run)
    run.record_derived(**copy.deepcopy(origin.run.derived_values))
    folder, manifest = checkpoint_folder(run.checkpoints, origin.step), copy.deepcopy(origin.checkpoint.manifest)
    if new_tensors:
        path = storage.join(folder, _REPLACEMENTS_PART)
        storage.write_bytes(path, safetensors.numpy.save(dict(new_tensors)))
        manifest["parts"][_REPLACEMENTS_PART] = {"crc32": checksum(path)}

    # The origin's best checkpoints are not copied, nor is the one that it would go back to after a divergence.
    state = manifest["state"]
    state["ranking"] = {"best": [], "validations_since_best": 0}
    state["watch"] = formats.LOSS_WATCH.dump(LossMonitor(calm_step=origin.step))
    if state["guard"] and not is_same_loss:  # Beside the origin's losses, the branch's might all look like spikes.
        state["guard"]["history"] = []
    write_manifest(folder, manifest)


def discard_copy(run: RunFolder) -> None:
    """Remove what an earlier attempt has copied into a branch that never began. Its origin may have been another."""
    if run.is_branch:
        for path in (run.checkpoints, run.metrics, run.tokenizer):
            storage.remove(path)


def _copy_files(origin: Origin, run: RunFolder) -> None:
    """Copy the checkpoint's parts, the tokenizer and the metrics up to the checkpoint, but no manifest."""
    with holding(origin.checkpoint) as source:
        copied = Checkpoint(checkpoint_folder(run.checkpoints, source.step), source.manifest)
        for part in source.parts:
            try:
                storage.copy_file(source.part_path(part), copied.part_path(part))
            except GapsumError as error:
                if source.step in finished_steps(origin.run.checkpoints):
                    raise
                raise GapsumError(f"{source.folder} was removed while it was being copied. {_KEEP_IT}") from error
            if not copied.is_intact(part):
                raise GapsumError(f"{storage.join(source.folder, part)} is damaged. Branch from another checkpoint.")

    for name in storage.list_names(origin.run.tokenizer):
        storage.copy_file(storage.join(origin.run.tokenizer, name), storage.join(run.tokenizer, name))
    lines = [line for line in read_metrics(origin.run.metrics) if line["step"] <= source.step]
    storage.write_bytes(run.metrics, b"".join(json.dumps(line).encode() + b"\n" for line in lines))


# While a branch waits in a scheduler's queue


def reserve_origin(settings: TrainingSettings, command: str) -> None:
    """Keep a copy of the checkpoint for a branch that was submitted, since the origin may remove it as it trains on."""
    if not settings._origin_checkpoint or RunFolder(settings.out).has_begun or _reserved_origin(settings):
        return
    try:
        origin = open_origin(settings, command)
        say(f"Copying {origin.checkpoint.folder}, so that it is still there when the job starts.")
        release_origin(settings.out)
        reserve = RunFolder(_reserve_folder(settings.out))
        _copy_files(origin, reserve)
        write_manifest(checkpoint_folder(reserve.checkpoints, origin.step), origin.checkpoint.manifest)
        reserve.save(**origin.run.config, copy_of=settings._origin_checkpoint)  # This completes the copy.
    except MissingInputError:  # An earlier stage has yet to make the checkpoint.
        return
    except (GapsumError, OSError) as error:
        if not RunFolder(settings.out).has_begun:
            warn(f"The job is submitted, but needs {settings._origin_checkpoint} to stay until it starts. {error}")
    if RunFolder(settings.out).has_begun:  # The job was quicker, and has made its own copy.
        release_origin(settings.out)


def release_origin(out: str) -> None:
    """Remove the copy that `reserve_origin` has made for the branch in `out`, if there is one."""
    storage.remove(storage.join(_reserve_folder(out), "config.json"))  # A half-removed copy must not look complete.
    storage.remove(_reserve_folder(out))


def _reserve_folder(out: str) -> str:
    return storage.join(storage.absolute(out), JOBS_FOLDER, "origin")


def _reserved_origin(settings: TrainingSettings) -> Origin | None:
    """Return the reserved copy of the checkpoint, unless there is none or the origin has written that step anew."""
    path, reserve = settings._origin_checkpoint, RunFolder(_reserve_folder(settings.out))
    if not path or reserve.config.get("copy_of") != path:
        return None
    reserved = Checkpoint.at(reserve.checkpoints, origin_step(path))
    current = Checkpoint.at(posixpath.dirname(path), origin_step(path))
    if reserved is None or (current and current.manifest["parts"] != reserved.manifest["parts"]):
        return None
    return Origin(reserve, reserved)
