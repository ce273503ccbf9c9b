"""The rules about whether a run may start or continue in its folder. This module does not import torch.

A run's identity is everything that decides its result: settings, and fingerprints of the data, the tokenizer and the
starting model. The run records it when it begins, and continues only with the same identity.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gapsum.io import storage
from gapsum.io.folder import require_same_settings, require_unused_folder
from gapsum.io.models.checkpoint import finished_steps
from gapsum.io.tensor_file import is_complete_file
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.training.branching.origin import release_origin
from gapsum.training.run import FOLDS_FOLDER, RunFolder, snapshot_folder

_START_FINGERPRINT_KEYS = ("init_weights", "init_settings")


def start_identity(init: str | None) -> dict[str, Any]:
    """Return the starting model's name as part of an identity. `record_start` adds the model's fingerprint."""
    return {"init": resolve_model(init).canonical_name if init else init}


def start_fingerprint(init: str) -> dict[str, Any]:
    """Return the starting model's fingerprint, under the keys that it has in an identity."""
    return dict(zip(_START_FINGERPRINT_KEYS, resolve_model(init).fingerprint(), strict=True))


def record_start(run: RunFolder, command: str, identity: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Save that training starts, and mark the run as unfinished. The first start fingerprints the starting model."""
    if init := _model_to_start_from(run, identity):
        fingerprint = start_fingerprint(init)
    else:
        fingerprint = {key: run.identity[key] for key in _START_FINGERPRINT_KEYS if key in run.identity}
    is_restart = run.has_begun and not run.is_finished  # Extending a finished run is no restart.
    run.save(
        command=command,
        identity={**identity, **fingerprint},
        settings=settings,
        starts=run.starts + 1,
        restarts=run.restarts + 1 if is_restart else run.restarts,
        working_folder=os.getcwd(),
        finished_steps=None,
        diverged=False,
    )
    if run.is_branch:
        release_origin(run.path)


def is_up_to_date(run: RunFolder, steps: int, patience: int = 0) -> bool:
    """Return whether a command with these `--steps` and `--patience` would find nothing left to do."""
    if run.finished_steps is None:
        return False
    is_out_of_patience = 0 < patience <= run.validations_since_best
    if run.finished_steps < steps and not is_out_of_patience:
        return False
    return not run.has_exported_model or _is_complete_model(run.model)


def require_continuable(run: RunFolder, command: str, identity: Mapping[str, Any]) -> None:
    """Raise unless the folder is unused, or holds a run that `command` may continue with this identity."""
    if not run.exists:
        own_folders = [FOLDS_FOLDER] if identity.get("folds") else []
        require_unused_folder(run.path, "a run", own_folders)
    elif run.command != command:
        raise GapsumError(f"{run.path} is a run of `gapsum {run.command}`. Choose another --out.")
    elif run.has_begun:
        compared = dict(identity)
        if run.has_diverged:  # With the same learning rate it would diverge at the same step again.
            compared.pop("learning_rate", None)
        require_same_settings(run.path, run.identity, compared)
        is_under_way = not run.is_finished and storage.exists(run.checkpoints)
        if not is_under_way:
            require_same_start_model(run)
        elif identity.get("lora"):  # Without LoRA, the checkpoints hold all the weights.
            require_same_start_model(run, weights_only=True)
    if init := _model_to_start_from(run, identity):
        resolve_model(init).require_newest()


def _model_to_start_from(run: RunFolder, identity: Mapping[str, Any]) -> str | None:
    """Return the model that the run has yet to load. A branch loads a checkpoint instead, unless it uses LoRA."""
    is_branch = identity.get("branch_from") or identity.get("cool_down_from")
    starts_from_full_checkpoint = is_branch and not identity.get("lora")
    if run.has_begun or starts_from_full_checkpoint:
        return None
    return identity.get("init")


def require_same_start_model(run: RunFolder, *, weights_only: bool = False) -> None:
    """Raise if the model that the run began from has changed since. A model that has been removed is no error."""
    stored = run.identity
    if not stored.get("init_weights"):
        return
    init = resolve_model(stored["init"])
    try:
        has_weights = init.fingerprint().weights is not None
    except JobFailedError:  # A store that is down does not mean that the model is gone.
        raise
    except GapsumError:
        return
    if weights_only:
        stored = {"init_weights": stored["init_weights"]}
    if has_weights:
        remedy = f"{init.name} has changed since that run began from it. Restore it, or choose another --out."
        init.require_unchanged(run.path, stored, _START_FINGERPRINT_KEYS, remedy)


def require_untrained(run: RunFolder) -> None:
    """Raise if a run that has no checkpoint was trained before, since starting at step 0 would replace its results."""
    if storage.exists(run.model):
        if not _is_complete_model(run.model):
            raise GapsumError(
                f"{run.model} is damaged, and no checkpoint is left. Restore it, or choose another --out."
            )
        raise GapsumError(
            f"{run.path} has a trained model but no checkpoint to continue from. "
            f"To train it further, give `--init {run.path}` and another --out."
        )
    if run.is_finished:
        raise GapsumError(f"{run.path} is finished and has no weights to continue from. Choose another --out.")


def require_reachable_snapshots(run: RunFolder, snapshots: Sequence[int], steps: int) -> None:
    """Raise if `--snapshots` names a step that the run has passed without keeping a snapshot or a checkpoint."""
    if steps == 0:  # A run that has begun finishes where it stands, and keeps its later snapshots in its plan.
        if snapshots and not run.has_begun:
            raise GapsumError(f"--snapshots has step {max(snapshots):,}, and the run has 0 --steps.")
        return
    for step in missing_snapshots(run, snapshots):
        checkpoint_steps = finished_steps(run.checkpoints)
        is_passed = step not in checkpoint_steps and step < max(checkpoint_steps, default=0)
        if is_passed or is_up_to_date(run, steps):
            raise GapsumError(
                f"{run.path} is past step {step:,} and has no snapshot of it. Take it out of --snapshots."
            )


def missing_snapshots(run: RunFolder, steps: Sequence[int]) -> list[int]:
    """Return those of the steps of which the run has no complete snapshot."""
    return [step for step in steps if not _is_complete_model(snapshot_folder(run.path, step))]


def _is_complete_model(folder: str) -> bool:
    return storage.exists(storage.join(folder, "config.json")) and is_complete_file(
        storage.join(folder, "model.safetensors")
    )
