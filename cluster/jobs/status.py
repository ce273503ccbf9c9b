"""Implements `gapsum status`, which shows how the job in a folder stands, wherever it runs."""

import dataclasses
from dataclasses import dataclass

from cluster.jobs.executor import LIVE
from cluster.jobs.pruning import reason_for_pruning
from cluster.jobs.submission import Submission, SubmittedStage
from gapsum.commands.command import Command, JobProgress
from gapsum.commands.settings import Settings, setting
from gapsum.commands.table import COMMANDS_WITH_PROGRESS, load
from gapsum.io import storage
from gapsum.io.folder import JOBS_FOLDER, OWNER_FILE, file_job_folder, is_owned, is_stalled
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import format_table, print_json
from gapsum.runtime.progress import format_duration
from gapsum.training.reporting.probe_scores import format_probe_score

_HEADINGS = ("stage", "on", "state", "step", "loss", "tokens/s", "MFU", "time left", "restarts")
# These columns are shown only if a stage has the scores of `pretrain --probe`.
_PROBE_COLUMNS = {"probe ROUGE-1": "probe_rouge1", "LEAD": "probe_lead_rouge1", "bits/byte": "probe_bits_per_byte"}


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """Holds the settings of `gapsum status`."""

    run: str = setting("the --out of a command, a sweep or a recipe", positional=True)
    json: bool = setting("print a JSON list", False)


@dataclass(frozen=True)
class StageStatus:
    """Says how one stage stands. Only training has the fields from `step` on."""

    name: str
    executor: str
    # waiting, running, stalled, finished, pruned, failed, cancelled, stopped, or unknown (to the scheduler).
    state: str
    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    restarts: int | None = None
    # The MFU: the share of the devices' peak FLOP/s that training reaches, from 0 to 1.
    share_of_peak: float | None = None
    # The latest scores of `pretrain --probe`, named as in `metrics.jsonl`.
    probe_rouge1: float | None = None
    probe_rouge2: float | None = None
    probe_rougeL: float | None = None
    probe_lead_rouge1: float | None = None
    probe_bits_per_byte: float | None = None


def status(settings: StatusSettings) -> list[StageStatus]:
    """Return how each stage of the job in a folder stands, wherever it runs."""
    folder = job_folder(settings.run)
    if submission := Submission.covering(folder):
        return [
            _stage_status(entry, submission.executor, state, folder_progress(entry.folder))
            for entry, state in zip(submission.entries, submission.states(), strict=True)
        ]

    # A single command that was started by hand leaves no submission.
    progress = folder_progress(folder)
    if not progress.has_begun and not is_owned(folder):
        raise GapsumError(f"No gapsum job has worked in {folder}. Give the --out of a command, a sweep or a recipe.")
    name = redact(folder).rpartition("/")[2]
    return [_stage_status(SubmittedStage(name, folder, handle=None), "local", "stopped", progress)]


def job_folder(out: str) -> str:
    """Return the folder of the job with this --out. A job that writes a single file has a folder beside that file."""
    beside_file = file_job_folder(out)
    if storage.exists(beside_file):
        return beside_file
    folder = storage.absolute(out)
    if not storage.exists(folder) and Submission.covering(folder) is None:
        raise GapsumError(f"{out} does not exist. Give the --out of a command, a sweep or a recipe.")
    return folder


def folder_progress(folder: str | None) -> JobProgress:
    """Return the progress in a folder whose command is not known, from the first command that finds its files there."""
    if folder is None or not holds_work(folder):
        return JobProgress()
    for name in COMMANDS_WITH_PROGRESS:
        read_progress = load(name).progress
        assert read_progress is not None
        progress = read_progress(folder)
        if progress.has_begun:
            return progress
    return JobProgress()


def holds_work(folder: str) -> bool:
    """Return whether the folder holds anything besides a scheduler's records and the claim of its owner."""
    return any(name not in (JOBS_FOLDER, OWNER_FILE) for name in storage.list_names(folder))


def _stage_status(entry: SubmittedStage, executor: str, reported_state: str, progress: JobProgress) -> StageStatus:
    state = _current_state(entry, reported_state, progress)
    training = progress.training
    if training is None:
        return StageStatus(entry.name, executor, state)
    seconds_left = None
    if training.seconds_per_step is not None and state != "finished":
        seconds_left = max(training.steps - training.step, 0) * training.seconds_per_step
    return StageStatus(
        entry.name,
        executor,
        state,
        step=training.step,
        steps=training.steps,
        loss=training.loss,
        tokens_per_second=training.tokens_per_second,
        seconds_left=seconds_left,
        restarts=training.restarts,
        share_of_peak=training.mfu,
        **training.probe_scores,
    )


def _current_state(entry: SubmittedStage, state: str, progress: JobProgress) -> str:
    """Correct the executor's `state` by the stage's folder, since the work may have gone on in another way."""
    if entry.folder is None:
        return state
    if not progress.has_begun and reason_for_pruning(entry.folder):
        return "pruned"
    if state not in (*LIVE, "finished"):
        if is_owned(entry.folder):
            state = "running"
        elif progress.finish_mark not in (None, entry.finish_mark):
            state = "finished"
    if state in ("running", "stopped", "failed") and is_stalled(entry.folder):
        return "stalled"
    was_extended = state == "finished" and progress.training is not None and progress.finish_mark is None
    if was_extended:
        return "running" if is_owned(entry.folder) else "stopped"
    return state


def _table_row(stage: StageStatus) -> tuple[str, ...]:
    return (
        stage.name,
        stage.executor,
        stage.state,
        "" if stage.step is None else f"{stage.step:,}/{stage.steps:,}",
        "" if stage.loss is None else f"{stage.loss:.3f}",
        "" if stage.tokens_per_second is None else f"{stage.tokens_per_second:,.0f}",
        "" if stage.share_of_peak is None else f"{stage.share_of_peak:.1%}",
        "" if stage.seconds_left is None else format_duration(stage.seconds_left),
        "" if stage.restarts is None else str(stage.restarts),
    )


def _probe_cells(stage: StageStatus) -> list[str]:
    scores = {key: getattr(stage, key) for key in _PROBE_COLUMNS.values()}
    return ["" if score is None else format_probe_score(key, score) for key, score in scores.items()]


def _print_status(settings: StatusSettings) -> None:
    stages = status(settings)
    if settings.json:
        print_json([dataclasses.asdict(stage) for stage in stages])
    elif any(stage.probe_rouge1 is not None for stage in stages):
        rows = [(*_table_row(stage), *_probe_cells(stage)) for stage in stages]
        print(format_table([(*_HEADINGS, *_PROBE_COLUMNS), *rows]))
    else:
        print(format_table([_HEADINGS, *map(_table_row, stages)]))


COMMAND = Command(StatusSettings, _print_status)
