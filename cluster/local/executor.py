"""Runs stages one after another in this process, so that torch is imported once."""

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence

from cluster.jobs.stage import Stage
from cluster.jobs.submission import Submission
from gapsum.io import storage
from gapsum.io.folder import log_path
from gapsum.io.log import logging_to
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.progress import say
from gapsum.runtime.signals import STOP_SIGNALS, handling_stop_signals

_STOP_CODES = (StoppedError.exit_code, 128 + signal.SIGINT)


def run_stages(
    folder: str,
    stages: Sequence[Stage],
    to_run: Sequence[Stage],
    ended: Callable[[Stage, str | None], object] = lambda stage, cause: None,
) -> dict[str, str]:
    """Run `to_run`, the unfinished part of `stages`, for the owner of `folder`. A stop signal raises `StoppedError`.

    Returns the cause of each failure, by stage. A failure holds back only the stages that wait for it.
    `ended` is told of each stage as it ends.
    """
    folder = storage.absolute(folder)
    if (earlier := Submission.read(folder)) and earlier.executor != "local" and earlier.is_live():
        raise GapsumError(f"{folder} has a job on {earlier.executor}. Wait for it, or `gapsum cancel {folder}`.")
    handles: dict[str, dict[str, str]] = {stage.name: {"state": "waiting"} for stage in to_run}
    submission = Submission.of(folder, "local", stages, handles)
    failures: dict[str, str] = {}
    with _noting_stop_signals() as signalled, handling_stop_signals(lambda _: _stop()), logging_to(log_path(folder)):
        submission.save()
        for number, stage in enumerate(to_run, 1):
            say(f"[{number}/{len(to_run)}] {stage.name}")
            handles[stage.name]["state"] = "running"
            submission.save()
            missing = [name for name in stage.after if name in failures and not stage.despite_failures]
            cause = f"It waits for {missing[0]}, which failed." if missing else _attempt(stage)
            _free_memory()
            stopping = signalled()
            if stopping and cause is not None:  # The signal may be what made it fail.
                _stop()
            if cause is not None:
                failures[stage.name] = cause
                say(f"{stage.name} failed: {cause}")
            handles[stage.name] |= {"state": "finished" if cause is None else "failed"}
            submission.save()
            ended(stage, cause)
            if stopping and number < len(to_run):
                _stop()
    return failures


def _stop() -> None:
    raise StoppedError("Stopped. The same command continues.")


def _attempt(stage: Stage) -> str | None:
    """The cause of a failure as text, since the exception's frames would keep a whole model alive."""
    environment = dict(os.environ)
    try:
        command, settings = stage.parsed
        command.run(settings)
    except GapsumError as error:
        if error.exit_code in _STOP_CODES:
            raise
        return str(error)
    except (Exception, SystemExit) as error:
        if not isinstance(error, OSError | MemoryError):
            say(traceback.format_exc())
        return redacted(f"{type(error).__name__}: {error}")
    finally:
        # Training sets RANK and the like for DeepSpeed, which the next stage would take for a launcher's.
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
    return None


def _free_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _noting_stop_signals() -> Iterator[Callable[[], bool]]:
    """Sees signals whichever handler takes them: a run that gets one after its last step simply finishes."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    os.set_blocking(write_end, False)
    with open(read_end, "rb") as received, open(write_end, "wb"):
        previous = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        try:
            yield lambda: any(number in STOP_SIGNALS for number in received.read() or b"")
        finally:
            signal.set_wakeup_fd(previous)
