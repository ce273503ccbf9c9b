"""Implements `gapsum cancel`, which asks the job in a folder to save and stop."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass

import psutil

from cluster.jobs.executor import LIVE, Handle, executor_class
from cluster.jobs.pruning import reason_for_pruning
from cluster.jobs.status import job_folder
from cluster.jobs.submission import Submission
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io.folder import is_alive_here, is_owned, is_stalled, read_owner
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn

# A stalled job gets so long to save before it is killed.
_LAST_CHANCE_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class CancelSettings(Settings):
    """Holds the settings of `gapsum cancel`."""

    run: str = setting("the --out of a command, a sweep or a recipe", positional=True)


def cancel(settings: CancelSettings) -> None:
    """Ask the job in a folder to save and stop. This waits only for a stalled local job, which is killed after 30 s."""
    folder = job_folder(settings.run)
    submission = Submission.covering(folder)
    if submission and submission.executor != "local" and (handles := _live_handles(submission)):
        executor_class(submission.executor).cancel(handles)
        say(f"Cancelled {len(handles):,} stage(s). Running ones save first; the same submission continues them.")
        return
    owner = read_owner(folder)
    if owner is None or not is_owned(folder):
        say(f"Nothing is running in {folder}.")
    elif not is_alive_here(owner):
        host = owner["machine"].split("/")[0]
        raise GapsumError(f"The job in {folder} runs on {host}. Cancel it from there.")
    else:
        _stop_local_job(owner["pid"], folder)


def withdraw_pruned(folder: str) -> None:
    """Take the pruned stages of the job in a folder out of the scheduler's queue."""
    submission = Submission.covering(folder)
    if submission is None or submission.executor == "local":
        return
    pruned = [entry for entry in submission.entries if reason_for_pruning(entry.folder)]
    try:
        if handles := [entry.handle for entry in pruned if entry.handle]:
            executor_class(submission.executor).withdraw(handles)
    except GapsumError as error:  # A container may lack the scheduler's tools.
        warn(f"The pruned stages stay queued, and each ends as soon as it starts: {error}")


def _live_handles(submission: Submission) -> list[Handle]:
    entries_and_states = zip(submission.entries, submission.states(), strict=True)
    return [entry.handle for entry, state in entries_and_states if entry.handle and state in LIVE]


def _stop_local_job(owner_pid: int, folder: str) -> None:
    """Send the folder's owner a SIGTERM, and kill the job if it is stalled and stays so."""
    processes = _job_processes(owner_pid)
    os.kill(owner_pid, signal.SIGTERM)
    _signal_all(processes, signal.SIGCONT)  # A process that a signal has suspended can then save too.
    deadline = time.monotonic() + _LAST_CHANCE_SECONDS
    while _has_stalled_stage(folder):
        if time.monotonic() > deadline:
            _signal_all(processes, signal.SIGKILL)
            say(f"Process {owner_pid} had stalled, and was killed. The same command continues from what it had saved.")
            return
        time.sleep(0.5)
    say(f"Process {owner_pid} is saving and stopping. The same command continues it.")


def _has_stalled_stage(folder: str) -> bool:
    """Return whether the job or one of its stages is stalled. A stage that stalled and has ended does not count."""
    folders = [folder]
    if submission := Submission.covering(folder):
        folders += [entry.folder for entry in submission.entries if entry.folder]
    return any(is_owned(path) and is_stalled(path) for path in folders)


def _signal_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _job_processes(owner_pid: int) -> list[psutil.Process]:
    """Return the owner, its descendants, and the ranks that were started beside it with the same command line."""
    processes = []
    with contextlib.suppress(psutil.Error):
        owner = psutil.Process(owner_pid)
        processes = [owner, *owner.children(recursive=True)]
        for sibling in psutil.Process(owner.ppid()).children():
            with contextlib.suppress(psutil.Error):
                if sibling.cmdline() == owner.cmdline():
                    processes.append(sibling)
    return processes


COMMAND = Command(CancelSettings, cancel)
