"""Gives `gapsum pretrain` its settings from `--config RUN/config.json`. This module needs no torch."""

from collections.abc import Mapping
from typing import Any

from gapsum.commands.config_file import RunConfig
from gapsum.training.repeat import stored_values, values_beside_flags
from pretrain.training.plan import resolve
from pretrain.training.settings import PretrainSettings


def repeated_values(run: RunConfig, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a repeat of a run or of a branch takes beside these flags."""
    values = values_beside_flags(stored_values(run, PretrainSettings, resolve), flags, PretrainSettings, resolve)
    if "probe" in flags and values.get("probe_examples") == 0:  # It would switch that probe off.
        del values["probe_examples"]
    return values
