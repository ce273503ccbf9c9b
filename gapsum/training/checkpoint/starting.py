"""Lets a run start from another run's checkpoint, of whose model it keeps a copy. This module needs no torch."""

import dataclasses
import time
from typing import Any, TypeVar

from gapsum.model.checkpoints.copies import copy_or_original, job_of_copy, keep_copy, needs_copy
from gapsum.runtime.errors import JobFailedError
from gapsum.training.defaults import find_stored_run
from gapsum.training.distributed.launch import rank_from_environment

# The settings of a training command that has `--init`.
S = TypeVar("S", bound=Any)

# How long the other ranks wait for the first to make the copy. The ranks' collectives wait as long.
_WAIT_SECONDS = 45 * 60
_POLL_SECONDS = 1.0


def with_copy_of_init(settings: S, command: str) -> S:
    """Return the settings with the run's copy in place of `--init`, if it has one. This changes nothing on disk."""
    if not settings.init:
        return settings
    run = find_stored_run(settings, command)
    # A branch shares the copy of the run that it comes from.
    job = job_of_copy(run.identity.get("init") or "") if run else settings.out
    return dataclasses.replace(settings, init=copy_or_original(settings.init, job)) if job else settings


def models_to_start_from(settings: Any, command: str) -> list[str]:
    """Return `--init` if the run has yet to begin from it, and otherwise nothing."""
    return [settings.init] if settings.init and find_stored_run(settings, command) is None else []


def copy_init(settings: S, command: str) -> S:
    """Make the copy if `--init` is a checkpoint or an unfinished run, and return the settings with that copy.

    Ranks that a launcher has started all call this before they are connected. The first makes the copy.
    """
    rank_info = rank_from_environment()
    for init in models_to_start_from(settings, command):
        if rank_info is None or rank_info.rank == 0:
            keep_copy(init, settings.out)
        else:
            _wait_for_copy(init, settings.out)
    return with_copy_of_init(settings, command)


def _wait_for_copy(init: str, job: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while needs_copy(init, job):
        if time.monotonic() > deadline:
            raise JobFailedError(f"The first rank has not copied {init} into {job}. All ranks must see that folder.")
        time.sleep(_POLL_SECONDS)
