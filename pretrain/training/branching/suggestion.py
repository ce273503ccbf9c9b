"""Refuses to continue a run with other data or settings, and suggests the branch that would make the change."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gapsum.commands.command import values_to_arguments
from gapsum.io import storage
from gapsum.io.folder import require_same_settings
from gapsum.io.models.checkpoint import checkpoint_folder, finished_steps
from gapsum.runtime.errors import GapsumError
from gapsum.training.defaults import is_given
from gapsum.training.run import RunFolder
from pretrain.shards.folder import ShardFolder
from pretrain.training.branching.inheritance import CHANGEABLE, values_of_run
from pretrain.training.settings import PretrainSettings


def require_same_course(
    run: RunFolder, identity: Mapping[str, Any], given: PretrainSettings, folders: Sequence[ShardFolder]
) -> None:
    """Raise if a run that has begun had other shards or settings, and suggest a branch if one may change them all."""
    hidden = {"shard_fingerprints", "tokenizer_fingerprint"}
    if run.has_diverged:  # It may continue with another learning rate.
        hidden.add("learning_rate")
    compared = {name: value for name, value in identity.items() if name not in hidden}
    changes = {name: value for name, value in compared.items() if run.identity.get(name, value) != value}
    shard_changes = _describe_shard_changes(run, folders)
    if not changes and not shard_changes:
        return

    remedy = "Give the same shards and settings to continue it, or choose another --out."
    if identity["tokenizer_fingerprint"] != run.identity["tokenizer_fingerprint"]:
        shard_changes.append(f"  {folders[0].path} was made with another tokenizer")
    elif command := _branch_command(run, changes, given, folders, has_other_shards=bool(shard_changes)):
        remedy = f"Give the same shards and settings to continue it. To change course, branch from it:\n  {command}"
    details = "\n".join([*shard_changes, remedy])
    require_same_settings(run.path, run.identity, compared, details)
    raise GapsumError(f"{run.path} was made with other shards:\n{details}")


def _describe_shard_changes(run: RunFolder, folders: Sequence[ShardFolder]) -> list[str]:
    """Return a line for each shard folder that differs from those of the run."""
    stored = values_of_run(run)
    if [folder.fingerprint for folder in folders] == stored["shard_fingerprints"]:
        return []
    paths = [storage.absolute(path) for path in stored["shards"]]
    missing = list(zip(stored["shard_fingerprints"], paths, strict=True))
    added = []
    for folder in folders:
        if match := next((pair for pair in missing if pair[0] == folder.fingerprint), None):
            missing.remove(match)
        else:
            added.append(folder.path)
    missing_paths = [path for _, path in missing]
    lines = [f"  {path} is left out" for path in missing_paths if path not in added]
    lines += [f"  {path} {'has changed since' if path in missing_paths else 'is new'}" for path in added]
    return lines or [f"  the folders were in this order: {', '.join(paths)}"]


def _branch_command(
    run: RunFolder,
    changes: Mapping[str, Any],
    given: PretrainSettings,
    folders: Sequence[ShardFolder],
    *,
    has_other_shards: bool,
) -> str | None:
    """Return the command that makes these changes from the run's newest checkpoint, or None if no branch can."""
    step = max(finished_steps(run.checkpoints), default=0)
    # A flag that was merely left out is no wish for a change, and a branch would inherit it.
    values = {name: value for name, value in changes.items() if value not in (None, [])}
    switches_decoder = "strategy" in values and "none" in (values["strategy"], run.identity["strategy"])
    can_branch = step > 0 and values.keys() <= set(CHANGEABLE) and not switches_decoder
    if not can_branch or not (values or has_other_shards):
        return None
    if has_other_shards and len(folders) > 1 and (given.weights or run.identity["weights"]):
        values["weights"] = given.weights or [folder.count("train") for folder in folders]

    steps = given.steps if is_given(given.steps) else run.settings["steps"]
    if steps <= step:
        steps = step + max(step // 4, 1, values.get("cool_down_steps", 0), 2 * values.get("warmup_steps", 0))
    values |= {"shards": given.shards, "steps": steps, "out": f"{run.path}-from-{step}"}
    values["branch_from"] = checkpoint_folder(run.checkpoints, step)
    return shlex.join(["gapsum", "pretrain", *values_to_arguments(PretrainSettings, values)])
