"""`gapsum submit`: from a command line to stages on a scheduler. Needs no torch."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any

from cluster.jobs.executor import EXECUTORS, LIVE, SubmitSettings, executor_class
from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage, check_ranks, check_stages, expanded, unfinished, with_resources
from cluster.jobs.submission import Submission
from gapsum.commands.command import Command, checked_table, read_toml
from gapsum.io import storage
from gapsum.io.folder import JOBS_FOLDER, is_owned
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import say, warn

_POLL_SECONDS = 2.0
_NOT_IN_A_PROFILE = {"command", "profile", "dry_run"}


def submit_to(executor_name: str, settings: SubmitSettings) -> str:
    """Returns the folder that `status`, `logs` and `cancel` take."""
    whole = Stage.of(settings.command)
    if whole.name == "submit":
        raise GapsumError("`gapsum submit` takes a command that does work, not another `submit`.")
    if getattr(whole.parsed[1], "dry_run", False) or getattr(whole.parsed[1], "on", "local") != "local":
        raise GapsumError("The submitted command may have neither --dry-run nor --on. Give --dry-run before the --.")
    _require_usable(whole, settings)
    settings = _with_profile(executor_name, settings)
    executor = executor_class(executor_name)(settings)
    folder = whole.folder or os.path.abspath(f"gapsum-jobs/{whole.name}-{time.strftime('%Y%m%d-%H%M%S')}")

    def stages(record: bool) -> list[Stage]:
        return [with_resources(stage, settings) for stage in expanded([whole], record=record)]

    check_stages([whole])
    to_run = unfinished(stages(record=False))
    check_stages(to_run, made_in=folder)
    check_ranks(to_run)
    if settings.dry_run:
        print(redacted(executor.describe(to_run, _workplace(folder)) if to_run else f"# {folder} is finished."))
        return folder
    _require_idle(folder)
    if not to_run:
        say(f"{folder} is finished, so nothing is submitted.")
        return folder
    everything = stages(record=True)
    storage.make_folder(_workplace(folder))
    submission = Submission.of(folder, executor_name, everything, executor.submit(to_run, _workplace(folder)))
    submission.save()
    say(f"Submitted {len(to_run):,} of {len(everything):,} stage(s). Follow them with `gapsum status {folder}`.")
    if settings.wait:
        _wait_for(submission)
    return folder


def submit_command(executor_name: str, arguments: Sequence[str], profile: str | None, dry_run: bool = False) -> None:
    """For `--on`: the same as `gapsum submit` with no flag but the profile and --dry-run."""
    settings = executor_class(executor_name).Settings(command=tuple(arguments), profile=profile, dry_run=dry_run)
    submit_to(executor_name, settings)


def _require_usable(stage: Stage, flags: Resources) -> None:
    if (flags.nodes or 1) > 1 and stage.kind not in ("ranks", "ray", "stages"):
        remedy = ", or give it --out" * stage.parsed[0].workers_take_gpus
        raise GapsumError(f"`gapsum {stage.name}` runs on one machine. Leave out --nodes{remedy}.")
    if flags.gpus and not stage.uses_gpus and stage.kind != "stages":
        warn(f"`gapsum {stage.name}` uses no GPU, so it is given none.")


def _with_profile(executor_name: str, settings: SubmitSettings) -> SubmitSettings:
    """Flags win. A list's items come after the profile's."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    usual = os.path.join(home, "gapsum", "site.toml")
    path = settings.profile or os.environ.get("GAPSUM_PROFILE") or (usual if os.path.exists(usual) else None)
    if path is None:
        return settings
    tables = read_toml(path)
    if stray := [key for key, value in tables.items() if key not in EXECUTORS or not isinstance(value, dict)]:
        raise GapsumError(f"{path}: '{stray[0]}' must stand under [{'] or ['.join(EXECUTORS)}].")
    changes: dict[str, Any] = {}
    for name, value in checked_table(tables.get(executor_name, {}), type(settings), path).items():
        if name in _NOT_IN_A_PROFILE:
            raise GapsumError(f"{path}: '{name}' does not belong in a site's profile.")
        given = getattr(settings, name)
        changes[name] = (
            value + given if isinstance(given, tuple) else value if given is None or given is False else given
        )
    return dataclasses.replace(settings, **changes)


def _workplace(folder: str) -> str:
    if not storage.is_remote(folder):
        return storage.join(folder, JOBS_FOLDER)
    digest = hashlib.sha256(folder.encode()).hexdigest()[:8]
    return os.path.abspath(f"gapsum-jobs/{folder.rpartition('/')[2]}-{digest}")


def _require_idle(folder: str) -> None:
    earlier = Submission.covering(folder)
    if is_owned(folder) or (earlier and earlier.is_live()):
        raise GapsumError(f"{folder} already has a job that is queued or running. Wait, or `gapsum cancel {folder}`.")


def _wait_for(submission: Submission) -> None:
    while not set(states := submission.states()).isdisjoint(LIVE):
        time.sleep(_POLL_SECONDS)
    if ended := [f"{e.name} ({s})" for e, s in zip(submission.entries, states, strict=True) if s != "finished"]:
        raise JobFailedError(f"Not finished: {', '.join(ended[:10])}. See `gapsum logs {submission.folder}`.")


def command_for(executor_name: str, settings: type[SubmitSettings]) -> Command[Any]:
    def run(given: SubmitSettings) -> None:
        folder = submit_to(executor_name, given)
        if not given.dry_run:
            print(redacted(folder))

    return Command(settings, run)
