"""Decides which settings a branch takes from its origin, and which it may change. This module needs no torch."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from gapsum.commands.help import format_value
from gapsum.commands.settings import flag_of, identity_values, setting_specs
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.training.branching.origin import cool_down_end, origin_step
from gapsum.training.defaults import is_given
from gapsum.training.resume import start_identity
from gapsum.training.run import RunFolder
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.shards.folder import ShardFolder
from pretrain.training.settings import PretrainSettings

# Of the settings that decide the result, a branch may change these, beside its shards and its steps.
CHANGEABLE = (
    *("weights", "language", "batch_size", "input_tokens", "target_tokens"),
    *("strategy", "ratio", "gaps_like", "phrase_words", "kept_share", "score_noise", "word_mask_ratio", "gap_marks"),
    *("learning_rate", "warmup_steps", "schedule", "cool_down_steps"),
    *("dropout", "weight_decay", "clip_norm", "skip_spikes"),
)
_OWN = ("out", "branch_from", "cool_down_from")
# A branch may well run on other machines than its origin.
_HARDWARE = (
    *("processes", "zero_stage", "offload", "activation_checkpointing", "precision", "without"),
    *("micro_batch_tokens", "compile", "stall_minutes"),
)
# These say how to read the file of --probe, so they are inherited only with it.
_PROBE_OPTIONS = ("probe_examples", "encoding", "document_field", "summary_field")


def values_of_run(run: RunFolder) -> dict[str, Any]:
    """Return a run's settings, with paths that hold in any working folder, and with the fingerprints of its shards."""
    return run.stored_settings("pretrain") | run.identity


def given_values(settings: PretrainSettings) -> dict[str, Any]:
    """Return the settings that the user has given, by name."""
    values = vars(settings)
    return {spec.name: values[spec.name] for spec in setting_specs(type(settings)) if values[spec.name] != spec.default}


def inherit(
    settings: PretrainSettings, source: Mapping[str, Any], *, has_begun: bool, has_gaps_like: bool
) -> PretrainSettings:
    """Return a branch's settings with the values of `source` for those that are left out.

    `source` has the origin's values, or the branch's own once it has begun. With `has_gaps_like`, the settings have the
    values that `--gaps-like` stands for.
    """
    given = given_values(settings)
    if not has_begun:
        _refuse_fixed_settings(settings, given, source)
    left_out = vars(settings).keys() - {*given, *_OWN, *_HARDWARE}
    if "probe" in given:
        left_out -= set(_PROBE_OPTIONS)
    inherited = {name: source[name] for name in left_out if name in source}

    # Some of the origin's values make no sense beside the branch's.
    values = {**source, **given}
    if "score_noise" in inherited and not values["strategy"].startswith(("ind-", "custom")):
        inherited["score_noise"] = 0.0
    if has_gaps_like and not has_begun:  # Its summaries decide the marks, and whether the gaps are sentences.
        inherited.pop("gap_marks", None)
        if inherited.get("strategy") == KEY_PHRASE:
            del inherited["strategy"]
    if settings.cool_down_from:
        keeps_cool_down_steps = has_begun
    else:
        keeps_cool_down_steps = values["schedule"] == "wsd" and not source["cool_down_from"]
    if not keeps_cool_down_steps:
        inherited.pop("cool_down_steps", None)
    if settings.shards and "weights" in inherited:
        inherited["weights"] = _weights_for(settings.shards, source, has_begun=has_begun)
    return _with_own_steps(dataclasses.replace(settings, **inherited), given, has_begun=has_begun)


def _refuse_fixed_settings(settings: PretrainSettings, given: Mapping[str, Any], origin: Mapping[str, Any]) -> None:
    """Raise if a flag contradicts a setting of the origin that its weights or its order of examples depend on."""
    values = identity_values(settings) | start_identity(settings.init)
    origin = {**origin, **start_identity(origin["init"])}
    fixed = [name for name in values if name in given and name not in (*CHANGEABLE, *_OWN)]
    differences = [
        f"  {flag_of(name)}: {'not set' if origin[name] is None else format_value(origin[name])} there, "
        f"{format_value(values[name])} now"
        for name in fixed
        if values[name] != origin[name]
    ]
    if differences:
        problem = f"A branch cannot change these settings of {settings._origin_checkpoint}:"
        remedy = "Leave them out, or start a new run, which can take trained weights from --init."
        raise GapsumError("\n".join([problem, *differences, remedy]))
    if is_given(settings.strategy) and (settings.strategy == "none") != (origin["strategy"] == "none"):
        raise GapsumError(
            f"A branch cannot change --strategy from {origin['strategy']} to {settings.strategy}, since none trains no "
            "decoder. Start a new run, which can take trained weights from --init."
        )


def _weights_for(shards: Collection[str], source: Mapping[str, Any], *, has_begun: bool) -> tuple[float, ...]:
    """Return the stored weights of these shard folders, wherever they stand in the list. Raise if one has none."""
    weights = source["weights"]
    if has_begun:  # Any other shards are refused later, by their names.
        return weights if len(weights) == len(shards) else ()
    if not weights or list(shards) == list(source["shards"]):
        return weights
    if len(shards) == 1:
        return ()
    if "shard_fingerprints" in source:
        stored_names, names = source["shard_fingerprints"], [ShardFolder(path).fingerprint for path in shards]
    else:  # The origin is only planned, and its shards need not exist yet.
        stored_names, names = map(storage.absolute, source["shards"]), list(map(storage.absolute, shards))
    unmatched = list(zip(stored_names, weights, strict=True))
    inherited = []
    for path, name in zip(shards, names, strict=True):
        match = next((pair for pair in unmatched if pair[0] == name), None)
        if match is None:
            raise GapsumError(
                f"The origin mixed its shards by --weights, and has none for {path}. "
                f"Give --weights, with a number for each of the {len(shards)} folders."
            )
        unmatched.remove(match)
        inherited.append(match[1])
    return tuple(inherited)


def _with_own_steps(settings: PretrainSettings, given: Collection[str], *, has_begun: bool) -> PretrainSettings:
    """Return the settings with the branch's last step, and with only the snapshots that are among its own steps."""
    assert settings._origin_checkpoint
    step, steps = origin_step(settings._origin_checkpoint), settings.steps
    if settings.cool_down_from:
        steps = cool_down_end(settings.cool_down_from, settings.cool_down_steps)
    elif steps <= step and not has_begun:
        raise GapsumError(
            f"The branch would begin after step {step:,} and end at step {steps:,}. "
            f"Give --steps above {step:,}, since they count from the start of the first run."
        )
    elif "snapshots" in given and max(settings.snapshots) > steps > 0:
        raise GapsumError(f"--snapshots has step {max(settings.snapshots):,}, and the run has {steps:,} --steps.")
    snapshots = tuple(snapshot for snapshot in settings.snapshots if step < snapshot <= steps)
    return dataclasses.replace(settings, steps=steps, snapshots=snapshots)
