"""Gives a run that has begun the values that it began with, whatever the defaults have become. Needs no torch."""

import posixpath
from collections.abc import Collection
from typing import TypeVar

from gapsum.commands.settings import deciding_values
from gapsum.runtime.errors import GapsumError
from gapsum.training.run import RunFolder
from gapsum.training.settings import TrainingSettings

S = TypeVar("S", bound=TrainingSettings)


def with_stored_values(settings: S) -> S:
    """Fill what the user left to the defaults from the run in `--out`, or from the run that it branches from."""
    run = RunFolder(settings.out)
    if not run.has_begun and settings.cool_down_from:
        run = RunFolder(posixpath.dirname(posixpath.dirname(settings.cool_down_from)))
    return with_values_of(run, settings)


def with_values_of(run: RunFolder, settings: S, excepted: Collection[str] = ()) -> S:
    """Fill what the user left to the defaults from `run`, if that has begun."""
    if not run.has_begun:
        return settings
    stored = run.identity
    names = settings._left_open.intersection(deciding_values(settings), stored).difference(excepted)
    try:
        return settings._with(**{name: stored[name] for name in names})
    except GapsumError:  # The flags contradict the run, and the comparison with its identity says how.
        return settings
