"""`gapsum logs` and `gapsum cancel`."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass

import psutil

from cluster.jobs.executor import LIVE, executor_class, read_log
from cluster.jobs.status import job_folder
from cluster.jobs.submission import Submission, finish_mark
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.folder import is_owned, is_stalled, lives_here, log_path, read_owner
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say

_FOLLOW_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class CancelSettings(Settings):
    """The settings of `gapsum cancel`."""

    run: str = setting("the --out of a command, a sweep or a recipe", positional=True)


@dataclass(frozen=True, kw_only=True)
class LogsSettings(CancelSettings):
    lines: int | None = setting("only the last N lines of each stage", None, minimum=1)
    follow: bool = setting("go on printing until the work ends", False)


def _submitted(folder: str) -> Submission | None:
    submission = Submission.covering(folder)
    return submission if submission and submission.executor != "local" else None


def _went_on_locally(submission: Submission, folder: str) -> bool:
    ended = set(submission.states()).isdisjoint((*LIVE, "finished"))
    anew = is_owned(folder) or finish_mark(folder) not in (None, submission.entries[0].finish_mark)
    return ended and anew and storage.exists(log_path(folder))


def _texts(folder: str) -> dict[str, str]:
    """By stage."""
    if (submission := _submitted(folder)) and not _went_on_locally(submission, folder):
        executor = executor_class(submission.executor)
        if texts := {entry.name: executor.log(entry.handle) for entry in submission.entries if entry.handle}:
            return texts
    above = Submission.covering(folder)
    for path in map(log_path, [folder, above.folder] if above else [folder]):
        if storage.exists(path):
            return {"": read_log(path)}
    raise GapsumError(f"{folder} has no log. Training, sweeps, recipes and submitted jobs keep one.")


def _print_logs(settings: LogsSettings) -> None:
    folder = job_folder(settings.run)
    printed: dict[str, int] = {}
    last_name = None
    while True:
        submission = _submitted(folder)
        live = settings.follow and (is_owned(folder) or bool(submission and submission.is_live()))
        texts = _texts(folder)
        for name, text in texts.items():
            new = text[printed.get(name, 0) :]
            if settings.lines and name not in printed:
                new = "".join(new.splitlines(keepends=True)[-settings.lines :])
            if new and len(texts) > 1 and name != last_name:
                print(f"==> {name} <==")
                last_name = name
            print(new, end="", flush=True)
            printed[name] = len(text)
        if not live:
            return
        time.sleep(_FOLLOW_SECONDS)


def cancel(settings: CancelSettings) -> None:
    """Ask the work in a folder to save and stop. It waits only for stalled work, which is ended after 30 s."""
    folder = job_folder(settings.run)
    if submission := _submitted(folder):
        states = zip(submission.entries, submission.states(), strict=True)
        if live := [entry.handle for entry, state in states if entry.handle and state in LIVE]:
            executor_class(submission.executor).cancel(live)
            say(f"Cancelled {len(live):,} stage(s). Running ones save first; the same submission continues them.")
            return
    owner = read_owner(folder)
    if owner is None or not is_owned(folder):
        say(f"Nothing is running in {folder}.")
    elif not lives_here(owner):
        raise GapsumError(f"The job in {folder} runs on {owner['machine'].split('/')[0]}. Cancel it from there.")
    else:
        _stop_here(owner["pid"], folder)


def _stop_here(owner: int, folder: str) -> None:
    processes = _processes_of(owner)
    os.kill(owner, signal.SIGTERM)
    _signal_all(processes, signal.SIGCONT)  # What a signal has frozen can then save too.
    deadline = time.monotonic() + _LAST_CHANCE_SECONDS
    while _hangs(folder):
        if time.monotonic() > deadline:
            _signal_all(processes, signal.SIGKILL)
            say(f"Process {owner} had stalled, and is ended. The same command continues from what it had saved.")
            return
        time.sleep(0.5)
    say(f"Process {owner} is saving and stopping. The same command continues it.")


def _hangs(folder: str) -> bool:
    """A stage that stalled earlier, and has ended, does not count."""
    submission = Submission.covering(folder)
    stages = [entry.folder for entry in submission.entries if entry.folder] if submission else []
    return any(is_owned(it) and is_stalled(it) for it in (folder, *stages))


def _signal_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _processes_of(owner: int) -> list[psutil.Process]:
    """The owner, its descendants, and the ranks that were started beside it with the same command line."""
    processes = []
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(owner)
        processes = [process, *process.children(recursive=True)]
        for sibling in psutil.Process(process.ppid()).children():
            with contextlib.suppress(psutil.Error):
                processes += [sibling] if sibling.cmdline() == process.cmdline() else []
    return processes


LOGS = Command(LogsSettings, _print_logs)
CANCEL = Command(CancelSettings, cancel)
