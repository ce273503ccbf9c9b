"""Decides the settings of a run that repeats another, for `--config RUN/config.json`. This module needs no torch.

A run stores its resolved settings, and not which of them the user gave. An exact repeat takes them all. With flags that
change something, the values that were only defaults are left out again, so that they follow those flags: with another
`--examples`, the few-shot preset fits the steps anew, while a learning rate that the user chose stays.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from gapsum.commands.command import parse_settings_table
from gapsum.commands.config_file import RunConfig
from gapsum.commands.settings import FROM_PRESET, Settings, find_setting, setting_specs
from gapsum.io import storage
from gapsum.model.checkpoints.copies import checkpoint_of_copy
from gapsum.model.checkpoints.template import WEIGHTS_FILE
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.training.run import PATH_SETTINGS, with_resolved_paths

# A training command's `resolve`. Its plan has the resolved `settings`, and an attribute for each derived value.
Resolve = Callable[[Any], Any]

# These say where the first run was put and started.
_PLACE_SETTINGS = ("out", "on", "profile")


def stored_values(run: RunConfig, settings: type[Settings], resolve: Resolve) -> dict[str, Any]:
    """Return the values with which a run in any folder trains as `run` did, whatever the defaults have become."""
    specs = {spec.name: spec for spec in setting_specs(settings)}
    # Only the identity has the version of the split rules, and the settings that the run's release lacked.
    identity = {name: value for name, value in run.contents.get("identity", {}).items() if name in specs}
    stored = identity | run.contents["settings"]
    stored["split_rules"] = stored.get("split_rules") or identity.get("split_rules")
    left_out = {name for name in stored if stored[name] is None and not (name in specs and specs[name].takes_word_none)}
    stored = {name: value for name, value in stored.items() if name not in (*left_out, *_PLACE_SETTINGS)}
    stored = with_resolved_paths(stored, _working_folder(run), (*PATH_SETTINGS, "checker", "candidates_dir"))
    values = parse_settings_table(stored, settings, run.path)
    if "init" in values:
        values["init"] = _original_of_copy(values["init"])

    # A derived value, such as the warm-up of a run that was extended, is named only if it would come out otherwise.
    if plan := _plan_of(values, settings, resolve):
        for name, value in run.contents.get("derived", {}).items():
            if name in specs and name not in values and getattr(plan, name, value) != value:
                values[name] = value
    return {name: value for name, value in values.items() if value != specs[name].default}


def without_defaults(values: Mapping[str, Any], settings: type[Settings], resolve: Resolve) -> dict[str, Any]:
    """Return the values without those that the presets give anyway. What remains is what the user chose."""
    chosen = dict(values)
    for name, value in values.items():
        if find_setting(settings, name).default is FROM_PRESET:
            others = {other: values[other] for other in values if other != name}
            plan = _plan_of(others, settings, resolve)
            if plan and getattr(plan.settings, name) == value:
                del chosen[name]
    return chosen


def values_beside_flags(
    values: Mapping[str, Any], flags: Mapping[str, Any], settings: type[Settings], resolve: Resolve
) -> dict[str, Any]:
    """Return those of a run's `stored_values` that still hold when these flags are given."""
    if flags.keys() <= set(_PLACE_SETTINGS):
        return dict(values)
    chosen = without_defaults(values, settings, resolve)
    require_fitting_learning_rate(values, chosen, flags)
    return chosen


def require_fitting_learning_rate(
    stored: Mapping[str, Any], chosen: Mapping[str, Any], flags: Mapping[str, Any]
) -> None:
    """Raise if a flag changes the optimizer, and would leave it with a learning rate that was chosen for another."""
    optimizer = stored.get("optimizer")
    if flags.get("optimizer", optimizer) != optimizer and "learning_rate" in chosen and "learning_rate" not in flags:
        raise GapsumError(
            f"The run in --config has a learning rate of {chosen['learning_rate']:g} for {optimizer}. "
            f"With --optimizer {flags['optimizer']}, give --learning-rate too."
        )


def _plan_of(values: Mapping[str, Any], settings: type[Settings], resolve: Resolve) -> Any:
    """Return the plan of a new run with these values, or None if there is none, as when its --init is gone."""
    try:
        return resolve(settings._from_values({**values, "out": os.devnull}))  # No run is stored there.
    except JobFailedError:  # A store that is down must not change the settings.
        raise
    except GapsumError:
        return None


def _working_folder(run: RunConfig) -> str:
    """Return the folder in which the run's relative paths were given.

    If that is unknown or gone, as after a project was moved, it follows from the run's --out and its present place.
    """
    recorded = run.contents.get("working_folder", "")
    if os.path.isdir(recorded) or run.folder is None:
        return recorded
    out = os.path.normpath(run.contents["settings"].get("out", ""))
    return run.folder.removesuffix(out) if run.folder.endswith(f"/{out}") else recorded


def _original_of_copy(init: str) -> str:
    """Return the checkpoint if `init` is a job's copy of one, unless only the copy still has the weights."""
    checkpoint = checkpoint_of_copy(init)
    if checkpoint is None:
        return init
    is_only_copy = not storage.exists(checkpoint) and storage.exists(storage.join(init, WEIGHTS_FILE))
    return init if is_only_copy else checkpoint
