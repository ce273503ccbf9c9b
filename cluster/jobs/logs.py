"""Implements `gapsum logs`, which prints what the job in a folder has reported."""

import time
from dataclasses import dataclass

from cluster.jobs.executor import LIVE, executor_class, read_log
from cluster.jobs.status import folder_progress, job_folder
from cluster.jobs.submission import Submission
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.folder import is_owned, log_path
from gapsum.runtime.errors import GapsumError

_POLL_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class LogsSettings(Settings):
    """Holds the settings of `gapsum logs`."""

    run: str = setting("the --out of a command, a sweep or a recipe", positional=True)
    lines: int | None = setting("print only the last N lines of each stage", None, minimum=1)
    follow: bool = setting("keep printing new lines until the job ends", False)


def _print_logs(settings: LogsSettings) -> None:
    folder = job_folder(settings.run)
    printed_characters: dict[str, int] = {}
    last_heading = None
    while True:
        # This is asked before the logs are read, so that a job's last lines are not missed.
        keep_following = settings.follow and _is_live(folder)
        logs = _read_logs(folder)
        for name, text in logs.items():
            new_text = text[printed_characters.get(name, 0) :]
            if settings.lines and name not in printed_characters:
                new_text = "".join(new_text.splitlines(keepends=True)[-settings.lines :])
            if new_text and len(logs) > 1 and name != last_heading:
                print(f"==> {name} <==")
                last_heading = name
            print(new_text, end="", flush=True)
            printed_characters[name] = len(text)
        if not keep_following:
            return
        time.sleep(_POLL_SECONDS)


def _is_live(folder: str) -> bool:
    """Return whether a job works in the folder, or a scheduler still has one for it."""
    if is_owned(folder):
        return True
    submission = Submission.covering(folder)
    return submission is not None and submission.executor != "local" and submission.is_live()


def _read_logs(folder: str) -> dict[str, str]:
    """Return the log of each stage by its name. A local job has a single log, whose name is empty."""
    submission = Submission.covering(folder)
    if submission and submission.executor != "local" and not _was_continued_locally(submission, folder):
        executor = executor_class(submission.executor)
        if logs := {entry.name: executor.log(entry.handle) for entry in submission.entries if entry.handle}:
            return logs
    # A stage that keeps no log of its own is in that of its recipe or sweep.
    folders = [folder, submission.folder] if submission else [folder]
    for path in map(log_path, folders):
        if storage.exists(path):
            return {"": read_log(path)}
    raise GapsumError(f"{folder} has no log. Training, sweeps, recipes and submitted jobs keep one.")


def _was_continued_locally(submission: Submission, folder: str) -> bool:
    """Return whether the scheduler's job ended unfinished, and a local command with a log has taken the work on."""
    if any(state in (*LIVE, "finished") for state in submission.states()):
        return False
    if not storage.exists(log_path(folder)):
        return False
    return is_owned(folder) or folder_progress(folder).finish_mark not in (None, submission.entries[0].finish_mark)


COMMAND = Command(LogsSettings, _print_logs)
