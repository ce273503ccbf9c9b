"""A cool-down is a new run that begins as a copy of another at one of its checkpoints. Needs no torch."""

import copy
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from gapsum.io import storage
from gapsum.io.folder import require_same
from gapsum.runtime.errors import GapsumError
from gapsum.training.checkpoint.folder import Checkpoint, checkpoint_folder, finished_steps, write_manifest
from gapsum.training.optim.schedules import DecaySchedule, InverseSqrtSchedule, LearningRateSchedule, build_schedule
from gapsum.training.resume import require_same_start_model
from gapsum.training.run import RunFolder, read_metrics
from gapsum.training.settings import TrainingSettings


def checked_origin(folder: str, command: str, identity: Mapping[str, Any]) -> tuple[RunFolder, Checkpoint]:
    """The run and the checkpoint to branch from."""
    run, step = RunFolder(posixpath.dirname(posixpath.dirname(folder))), int(folder.rpartition("-")[2])
    if run.command != command:
        raise GapsumError(f"{run.path} is not a run of `gapsum {command}`.")
    if run.settings.get("cool_down_from"):
        raise GapsumError(f"{run.path} is a cool-down itself. Branch from the run that it began from.")
    kept = finished_steps(run.checkpoints)
    if step not in kept or not (checkpoint := Checkpoint.at(run.checkpoints, step)):
        raise GapsumError(
            f"{run.path} has no checkpoint of step {step}. It has: {', '.join(map(str, kept)) or 'none'}."
        )
    own = ("cool_down_from", "cool_down_steps")
    same = {name: value for name, value in identity.items() if name not in own}
    require_same(run.path, run.identity, same, "A cool-down needs the settings of the run that it branches from.")
    if identity.get("lora"):  # The checkpoint holds only the adapters.
        require_same_start_model(run, weights_only=True)
    return run, checkpoint


def copy_origin(origin: RunFolder, checkpoint: Checkpoint, run: RunFolder) -> None:
    """The other run may go on, and remove that checkpoint. The manifest comes last, so a copy cut short is redone."""
    step, settings = checkpoint.step, origin.settings
    branch = {"step": step, "steps": settings["steps"], "cool_down_steps": settings.get("cool_down_steps")}
    run.save(derived=copy.deepcopy(origin.config.get("derived", {})) | {"branch": branch})
    for name in storage.list_names(origin.tokenizer):
        storage.copy_file(storage.join(origin.tokenizer, name), storage.join(run.tokenizer, name))
    lines = (json.dumps(line).encode() + b"\n" for line in read_metrics(origin.metrics) if line["step"] <= step)
    storage.write_bytes(run.metrics, b"".join(lines))
    folder = checkpoint_folder(run.checkpoints, step)
    for part in checkpoint.parts:
        storage.copy_file(storage.join(checkpoint.folder, part), storage.join(folder, part))
    # Its best checkpoints stay with it, and so does the one that it would go back to.
    state = {name: value for name, value in checkpoint.manifest["state"].items() if name not in ("ranking", "watch")}
    write_manifest(folder, checkpoint.manifest | {"state": state})


def schedule_of(settings: TrainingSettings, run: RunFolder, usual: LearningRateSchedule) -> LearningRateSchedule:
    """`usual` is the task's. --schedule replaces it if it is the papers'."""
    branch = run.config.get("derived", {}).get("branch")
    steps = (branch["steps"], branch["cool_down_steps"]) if branch else (settings.steps, settings.cool_down_steps)
    schedule = build_schedule(settings.schedule, usual, *steps) if isinstance(usual, InverseSqrtSchedule) else usual
    return DecaySchedule(schedule, "cool-down", branch["step"], settings.steps) if branch else schedule
