"""`gapsum status`: how the work in a folder stands, wherever it runs."""

import dataclasses
import statistics
from dataclasses import dataclass

from cluster.jobs.executor import LIVE
from cluster.jobs.submission import Submission, finish_mark, run_config
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.folder import FILE_JOB_RECORD, folder_of_file_job, is_owned, is_stalled
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json, table_text
from gapsum.runtime.progress import duration
from gapsum.training.checkpoint.folder import finished_steps
from gapsum.training.run import RunFolder, read_metrics

_TAIL_BYTES = 200_000


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """The settings of `gapsum status`."""

    run: str = setting("the --out of a command, a sweep or a recipe", positional=True)
    json: bool = setting("print a JSON list", False)


@dataclass(frozen=True)
class StageStatus:
    name: str
    executor: str
    # waiting, running, stalled, finished, failed, cancelled, stopped, or unknown where the scheduler has forgotten it.
    state: str
    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    restarts: int | None = None
    # Of the devices' peak FLOP/s, from 0 to 1.
    share_of_peak: float | None = None


def status(settings: StatusSettings) -> list[StageStatus]:
    """How each stage of the work in a folder stands, wherever it runs."""
    folder = job_folder(settings.run)
    submission = Submission.covering(folder)
    if submission is None:
        if (
            not is_owned(folder)
            and finish_mark(folder) is None
            and not run_config(folder)
            and {"job", FILE_JOB_RECORD}.isdisjoint(storage.list_names(folder))
        ):
            raise GapsumError(f"No gapsum job has worked in {folder}.")
        return [_status_of(redacted(folder).rpartition("/")[2], "local", "stopped", folder)]
    states = zip(submission.entries, submission.states(), strict=True)
    return [
        _status_of(entry.name, submission.executor, state, entry.folder, entry.finish_mark) for entry, state in states
    ]


def job_folder(run: str) -> str:
    if storage.exists(beside := folder_of_file_job(run)):
        return beside
    if not storage.exists(folder := storage.absolute(run)) and Submission.covering(folder) is None:
        raise GapsumError(f"{run} does not exist. Give the --out of a command, a sweep or a recipe.")
    return folder


def _status_of(name: str, executor: str, state: str, folder: str | None, mark: int | None = None) -> StageStatus:
    """The folder knows better than a scheduler that is done with it: the work may have gone on in another way."""
    if folder and state not in (*LIVE, "finished"):
        state = "running" if is_owned(folder) else "finished" if finish_mark(folder) not in (None, mark) else state
    if folder and state in ("running", "stopped", "failed") and is_stalled(folder):
        state = "stalled"
    config = run_config(folder) if folder else {}
    if not folder or not config:
        return StageStatus(name, executor, state)
    if state == "finished" and config["finished_steps"] is None:  # It has been extended since.
        state = "running" if is_owned(folder) else "stopped"
    lines = [line for line in read_metrics(storage.join(folder, "metrics.jsonl"), _TAIL_BYTES) if "loss" in line][-5:]
    steps, last = config["settings"]["steps"], lines[-1] if lines else {}
    # A stop saves at any step, logged or not.
    step, left = max([last.get("step", 0), *finished_steps(storage.join(folder, "checkpoints"))]), None
    if lines and state != "finished":
        left = max(steps - step, 0) * statistics.median(line["seconds_per_step"] for line in lines)
    return StageStatus(
        name,
        executor,
        state,
        step,
        steps,
        last.get("loss"),
        last.get("tokens_per_second"),
        left,
        RunFolder(folder).restarts,
        last.get("share_of_peak"),
    )


def _print_status(settings: StatusSettings) -> None:
    stages = status(settings)
    if settings.json:
        print_json([dataclasses.asdict(stage) for stage in stages])
        return
    rows = [("stage", "on", "state", "step", "loss", "tokens/s", "of peak", "time left", "restarts")]
    rows += [
        (
            stage.name,
            stage.executor,
            stage.state,
            "" if stage.step is None else f"{stage.step:,}/{stage.steps:,}",
            "" if stage.loss is None else f"{stage.loss:.3f}",
            "" if stage.tokens_per_second is None else f"{stage.tokens_per_second:,.0f}",
            "" if stage.share_of_peak is None else f"{stage.share_of_peak:.1%}",
            "" if stage.seconds_left is None else duration(stage.seconds_left),
            "" if stage.restarts is None else str(stage.restarts),
        )
        for stage in stages
    ]
    print(table_text(rows))


COMMAND = Command(StatusSettings, _print_status)
