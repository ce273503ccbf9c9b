"""Gives `gapsum sweep` its settings from a fine-tuning run's `--config RUN/config.json`."""

from collections.abc import Mapping
from typing import Any

from finetune.sweeps.settings import SCRATCH, setting_of_axis
from finetune.training.repeat import resolver
from finetune.training.settings import FinetuneSettings
from gapsum.commands.config_file import RunConfig
from gapsum.training import repeat

# A sweep has its own flags for these, or sets them for each cell.
_NOT_FOR_A_SWEEP = ("examples", "seed", "fold", "keep_weights", "score_validation", "compare_examples")


def sweep_values(run: RunConfig, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return a fine-tuning run's data set, starting model and chosen settings, as the values of `gapsum sweep`."""
    resolve_for_run = resolver(run)
    stored = repeat.stored_values(run, FinetuneSettings, resolve_for_run)
    values = repeat.without_defaults(stored, FinetuneSettings, resolve_for_run)
    varied = [setting_of_axis(axis) for axis in flags.get("grid", ())]
    if "epochs" in (*flags, *varied):
        values.pop("steps", None)
    values = {name: value for name, value in values.items() if name not in (*_NOT_FOR_A_SWEEP, *varied)}
    repeat.require_fitting_learning_rate(stored, values, flags)
    values["datasets"] = (values.pop("dataset"),)
    values["init"] = (values.get("init", SCRATCH),)
    return values
