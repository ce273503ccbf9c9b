"""Runs stages one after another in this process, so that torch is imported only once."""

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
from gapsum.io.mirror import logging_to
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.progress import say
from gapsum.runtime.signals import STOP_SIGNALS, handling_stop_signals, raise_stopped

# A stage that ends with one of these codes was stopped by a signal, and has not failed.
_STOP_CODES = (StoppedError.exit_code, 128 + signal.SIGINT)


def run_stages(
    folder: str,
    stages: Sequence[Stage],
    to_run: Sequence[Stage],
    on_stage_end: Callable[[Stage, str | None], object] | None = None,
) -> dict[str, str]:
    """Run `to_run`, the unfinished part of `stages`, and return the cause of each failure by the stage's name.

    The caller must own `folder`. A failure holds back only the stages that wait for it, and a stop signal raises
    `StoppedError`. `on_stage_end` gets each stage as it ends, with the cause of its failure or None.
    """
    folder = storage.absolute(folder)
    require_no_scheduler_job(folder)
    handles = {stage.name: {"state": "waiting"} for stage in to_run}
    submission = Submission.of(folder, "local", stages, handles)
    failures: dict[str, str] = {}

    def save_state(stage: Stage, state: str) -> None:
        handles[stage.name]["state"] = state  # The submission holds this same handle.
        submission.save()

    with _watch_stop_signals() as got_stop_signal, handling_stop_signals(raise_stopped), logging_to(log_path(folder)):
        submission.save()
        for number, stage in enumerate(to_run, 1):
            say(f"[{number}/{len(to_run)}] {stage.name}")
            save_state(stage, "running")
            failed_before = [name for name in stage.after if name in failures]
            if failed_before and not stage.despite_failures:
                cause: str | None = f"It waits for {failed_before[0]}, which failed."
            elif reason := stage.reason_to_skip():
                say(f"Pruned. {reason}")
                cause = None
            else:
                cause = _run_stage(stage)
            _free_memory()

            must_stop = got_stop_signal()
            if cause is not None:
                if must_stop:  # The signal may be what made the stage fail.
                    raise_stopped()
                failures[stage.name] = cause
                say(f"{stage.name} failed: {cause}")
            save_state(stage, "finished" if cause is None else "failed")
            if on_stage_end:
                on_stage_end(stage, cause)
            if must_stop and number < len(to_run):
                raise_stopped()
    return failures


def require_no_scheduler_job(folder: str) -> None:
    """Raise if Slurm or Ray has a stage of this folder queued or running."""
    earlier = Submission.read(folder)
    if earlier and earlier.executor != "local" and earlier.is_live():
        raise GapsumError(f"{folder} has a job on {earlier.executor}. Wait for it, or `gapsum cancel {folder}`.")


def _run_stage(stage: Stage) -> str | None:
    """Run the stage, and return the cause if it fails.

    The cause is returned as text, since the exception's frames would keep a whole model alive.
    """
    environment_before = dict(os.environ)
    try:
        stage.command.run(stage.settings)
    except GapsumError as error:
        if error.exit_code in _STOP_CODES:
            raise
        return str(error)
    except (Exception, SystemExit) as error:
        if not isinstance(error, OSError | MemoryError):
            say(traceback.format_exc())
        return redact(f"{type(error).__name__}: {error}")
    finally:
        # Training sets RANK and the like for DeepSpeed, which the next stage would take for a launcher's.
        for name in os.environ.keys() - environment_before.keys():
            del os.environ[name]
        os.environ.update(environment_before)
    return None


def _free_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _watch_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a stop signal has come since its last call, whichever handler took it.

    A stage's own handler may hide the signal: a run that gets one after its last step simply finishes.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    os.set_blocking(write_end, False)
    with open(read_end, "rb") as pipe, open(write_end, "wb"):

        def got_stop_signal() -> bool:
            signal_numbers = pipe.read() or b""  # An empty pipe gives None.
            return any(number in STOP_SIGNALS for number in signal_numbers)

        previous_fd = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        try:
            yield got_stop_signal
        finally:
            signal.set_wakeup_fd(previous_fd)
