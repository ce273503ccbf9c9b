"""Implements `--cool-down-from`. This module needs no torch.

A cool-down is a new run that begins as a copy of another run, its origin, at one of that run's checkpoints. Its
learning rate then falls to zero.
"""

import copy
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.folder import require_same_settings
from gapsum.runtime.errors import GapsumError
from gapsum.training.checkpoint.folder import Checkpoint, checkpoint_folder, finished_steps, write_manifest
from gapsum.training.divergence import LossMonitor
from gapsum.training.resume import require_same_start_model
from gapsum.training.run import RunFolder, read_metrics


def origin_run(cool_down_from: str) -> RunFolder:
    """Return the run that holds the checkpoint RUN/checkpoints/step-N."""
    return RunFolder(posixpath.dirname(posixpath.dirname(cool_down_from)))


def origin_step(cool_down_from: str) -> int:
    """Return the step of the checkpoint RUN/checkpoints/step-N."""
    return int(cool_down_from.rpartition("-")[2])


def last_step(cool_down_from: str, cool_down_steps: int | None) -> int:
    """Return the step at which a cool-down ends. By default the cool-down is a fifth of all steps."""
    step = origin_step(cool_down_from)
    return step + (cool_down_steps or max(step // 4, 1))


def open_origin(cool_down_from: str, command: str, identity: Mapping[str, Any]) -> tuple[RunFolder, Checkpoint]:
    """Return the run and the checkpoint to branch from, or raise if a run with this identity cannot follow them."""
    origin, step = origin_run(cool_down_from), origin_step(cool_down_from)
    if origin.command != command:
        raise GapsumError(f"{origin.path} is not a run of `gapsum {command}`.")
    if origin.settings.get("cool_down_from"):
        raise GapsumError(f"{origin.path} is a cool-down itself. Branch from the run that it began from.")

    kept_steps = finished_steps(origin.checkpoints)
    checkpoint = Checkpoint.at(origin.checkpoints, step) if step in kept_steps else None
    if checkpoint is None:
        listed = ", ".join(map(str, kept_steps)) or "none"
        raise GapsumError(f"{origin.path} has no checkpoint of step {step}. It has: {listed}.")

    shared = {name: value for name, value in identity.items() if name not in ("cool_down_from", "cool_down_steps")}
    remedy = "A cool-down needs the settings of the run that it branches from."
    require_same_settings(origin.path, origin.identity, shared, remedy)
    if identity.get("lora"):  # The checkpoint holds only the adapters.
        require_same_start_model(origin, weights_only=True)
    return origin, checkpoint


def copy_origin(origin: RunFolder, checkpoint: Checkpoint, run: RunFolder) -> None:
    """Copy the origin's plan, tokenizer, metrics and checkpoint, which the origin may remove as it trains on."""
    step = checkpoint.step
    branch = {"step": step, "steps": origin.settings["steps"], "cool_down_steps": origin.identity["cool_down_steps"]}
    run.save(derived=copy.deepcopy(origin.derived_values) | {"branch": branch})
    for name in storage.list_names(origin.tokenizer):
        storage.copy_file(storage.join(origin.tokenizer, name), storage.join(run.tokenizer, name))
    lines = (json.dumps(line).encode() + b"\n" for line in read_metrics(origin.metrics) if line["step"] <= step)
    storage.write_bytes(run.metrics, b"".join(lines))

    folder = checkpoint_folder(run.checkpoints, step)
    for part in checkpoint.parts:
        storage.copy_file(storage.join(checkpoint.folder, part), storage.join(folder, part))
    # The origin's best checkpoints are not copied, nor is the one that it would go back to after a divergence.
    fresh_state = {
        "ranking": {"best": [], "validations_since_best": 0},
        "watch": formats.LOSS_WATCH.dump(LossMonitor(calm_step=step)),
    }
    # The manifest comes last, so that a copy which was cut short is made again.
    write_manifest(folder, checkpoint.manifest | {"state": checkpoint.manifest["state"] | fresh_state})
