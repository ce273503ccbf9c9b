"""Implements `gapsum submit`, which turns a command line into stages and hands them to a scheduler. Needs no torch."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any

from cluster.jobs.executor import EXECUTORS, SubmitSettings, any_live, executor_class
from cluster.jobs.pruning import reason_for_pruning
from cluster.jobs.resources import Resources
from cluster.jobs.stage import (
    Stage,
    check_ranks,
    check_stages,
    copy_checkpoints,
    expand_stages,
    resolve_resources,
    unfinished_stages,
)
from cluster.jobs.submission import Submission
from gapsum.commands.command import Command, parse_settings_table, read_toml
from gapsum.io import storage
from gapsum.io.folder import JOBS_FOLDER, is_owned
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import say, warn

_POLL_SECONDS = 2.0
_NOT_IN_A_PROFILE = {"command", "profile", "dry_run"}


def submit_to(executor_name: str, settings: SubmitSettings) -> str:
    """Submit the command's unfinished stages, and return the folder that `status`, `logs` and `cancel` take."""
    job = Stage.of(settings.command)
    _require_submittable(job, settings)
    settings = _apply_profile(executor_name, settings)
    executor = executor_class(executor_name)(settings)
    folder = job.folder or os.path.abspath(f"gapsum-jobs/{job.name}-{time.strftime('%Y%m%d-%H%M%S')}")
    jobs_folder = _jobs_folder(folder)

    check_stages([job])
    to_run = unfinished_stages(_resolve_stages(job, settings, record=False))
    check_stages(to_run, made_in=folder)
    check_ranks(to_run)
    if settings.dry_run:
        description = executor.describe(to_run, jobs_folder) if to_run else f"# {folder} is finished."
        print(redact(description))
        return folder
    _require_idle(folder)
    if not to_run:
        say(f"{folder} is finished, so nothing is submitted.")
        return folder

    if copy_checkpoints([job], [folder, *(stage.folder for stage in to_run if stage.folder)]):
        to_run = unfinished_stages(_resolve_stages(job, settings, record=False))  # A sweep's cells name the copies.
    all_stages = _resolve_stages(job, settings, record=True)
    storage.make_folder(jobs_folder)
    handles = executor.submit(to_run, jobs_folder)
    submission = Submission.of(folder, executor_name, all_stages, handles)
    submission.save()
    if job.command.submitted:
        job.command.submitted(job.settings)
    say(f"Submitted {len(to_run):,} of {len(all_stages):,} stage(s). Follow them with `gapsum status {folder}`.")
    if settings.wait:
        _wait_for(submission)
    return folder


def submit_command(executor_name: str, arguments: Sequence[str], profile: str | None, **flags: Any) -> None:
    """Submit a command for its `--on`, as `gapsum submit` does with this profile and these other flags."""
    settings = executor_class(executor_name).Settings(command=tuple(arguments), profile=profile, **flags)
    submit_to(executor_name, settings)


def make_submit_command(executor_name: str, settings_class: type[SubmitSettings]) -> Command[Any]:
    """Return the command `gapsum submit NAME` for an executor."""

    def run(settings: SubmitSettings) -> None:
        folder = submit_to(executor_name, settings)
        if not settings.dry_run:
            print(redact(folder))

    return Command(settings_class, run)


def _resolve_stages(job: Stage, defaults: Resources, *, record: bool) -> list[Stage]:
    """Return the stages that make up the job, each with the resources that it gets."""
    return [resolve_resources(stage, defaults) for stage in expand_stages([job], record=record)]


def _require_submittable(job: Stage, asked: Resources) -> None:
    """Raise if the command cannot be submitted, or cannot use the nodes that were asked for."""
    if job.name == "submit":
        raise GapsumError("`gapsum submit` takes a command that does work, not another `submit`.")
    flags = vars(job.settings)
    if flags.get("dry_run") or flags.get("on", "local") != "local":
        raise GapsumError("The submitted command may have neither --dry-run nor --on. Give --dry-run before the --.")
    if asked.nodes and asked.nodes > 1 and job.kind not in ("ranks", "ray", "stages"):
        other_remedy = ", or give it --out" if job.command.workers_take_gpus else ""
        raise GapsumError(f"`gapsum {job.name}` runs on one machine. Leave out --nodes{other_remedy}.")
    if asked.gpus and not job.uses_gpus and job.kind != "stages":
        warn(f"`gapsum {job.name}` uses no GPU, so it is given none.")


def _apply_profile(executor_name: str, settings: SubmitSettings) -> SubmitSettings:
    """Fill in the settings from the site's profile. Flags override it, and repeated flags add to its lists."""
    path = settings.profile or _default_profile()
    if path is None:
        return settings
    tables = read_toml(path)
    for key, value in tables.items():
        if key not in EXECUTORS or not isinstance(value, dict):
            headings = " or ".join(f"[{name}]" for name in EXECUTORS)
            raise GapsumError(f"{path}: '{key}' must stand under {headings}.")

    changes: dict[str, Any] = {}
    for name, profile_value in parse_settings_table(tables.get(executor_name, {}), type(settings), path).items():
        if name in _NOT_IN_A_PROFILE:
            raise GapsumError(f"{path}: '{name}' does not belong in a site's profile.")
        flag_value = getattr(settings, name)
        if isinstance(flag_value, tuple):
            changes[name] = profile_value + flag_value
        elif flag_value is None or flag_value is False:
            changes[name] = profile_value
    return dataclasses.replace(settings, **changes)


def _default_profile() -> str | None:
    """Return the path in GAPSUM_PROFILE, or else that of the user's site.toml if it exists."""
    if path := os.environ.get("GAPSUM_PROFILE"):
        return path
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = os.path.join(config_home, "gapsum", "site.toml")
    return path if os.path.exists(path) else None


def _jobs_folder(folder: str) -> str:
    """Return the folder for a job's scripts and logs. It must be on a disk, even if the job writes to a store."""
    if not storage.is_remote(folder):
        return storage.join(folder, JOBS_FOLDER)
    name = folder.rpartition("/")[2]
    digest = hashlib.sha256(folder.encode()).hexdigest()[:8]
    return os.path.abspath(f"gapsum-jobs/{name}-{digest}")


def _require_idle(folder: str) -> None:
    earlier = Submission.covering(folder)
    if is_owned(folder) or (earlier and earlier.is_live()):
        raise GapsumError(f"{folder} already has a job that is queued or running. Wait, or `gapsum cancel {folder}`.")


def _wait_for(submission: Submission) -> None:
    """Return once every stage has finished. Raise if all have ended and some have not finished."""
    while any_live(states := submission.states()):
        time.sleep(_POLL_SECONDS)
    entries_and_states = zip(submission.entries, states, strict=True)
    unfinished = [
        f"{entry.name} ({state})"
        for entry, state in entries_and_states
        if state != "finished" and not reason_for_pruning(entry.folder)
    ]
    if unfinished:
        raise JobFailedError(f"Not finished: {', '.join(unfinished[:10])}. See `gapsum logs {submission.folder}`.")
