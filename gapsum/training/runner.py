"""Runs a training job, in this process or in ranks that it starts. torch is imported only if there is work to do."""

import gc
from collections.abc import Mapping
from typing import Any

from gapsum.commands.command import settings_to_arguments
from gapsum.runtime.errors import AlreadyReportedError, GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.training.distributed.launch import RankInfo, exit_when_launcher_dies, rank_from_environment, start_ranks
from gapsum.training.job import TrainingJob
from gapsum.training.resume import is_up_to_date
from gapsum.training.run import RunFolder
from gapsum.training.tuning.micro_batch import read_memory_limit


def run_job(job: TrainingJob) -> RunFolder:
    """Train unless the run is finished, and return its folder. A run that runs out of memory starts again."""
    exit_when_launcher_dies()
    run, rank_info = job.open_folder(), rank_from_environment()
    if is_up_to_date(run, job.settings.steps, job.patience):
        if rank_info is None or rank_info.rank == 0:
            _say_finished(job, run)
        return run

    # One rank of several cannot start the others again. Their launcher or the scheduler does that.
    can_restart = rank_info is None or rank_info.size == 1
    while True:
        memory_limit = read_memory_limit(run)
        try:
            _run_attempt(job, rank_info)
            break
        except GapsumError as error:
            if not (can_restart and _asks_for_restart(run, memory_limit)):
                raise
            if not isinstance(error, AlreadyReportedError):
                warn(str(error))
        gc.collect()  # Reference cycles hold the failed attempt's tensors.
    run.reload()
    return run


def _run_attempt(job: TrainingJob, rank_info: RankInfo | None) -> None:
    """Train as one rank, or start several ranks, which each run the same command with its resolved settings."""
    processes = _process_count(job.settings.processes) if rank_info is None else 1
    if processes > 1:
        start_ranks([job.command, *settings_to_arguments(job.settings)], processes)
    else:
        from gapsum.training.rank import train_as_rank

        train_as_rank(job, rank_info or RankInfo())


def _say_finished(job: TrainingJob, run: RunFolder) -> None:
    step = run.finished_steps or 0
    message = f"{run.path} is finished, at step {step:,}."
    if step < job.settings.steps:
        message += " It stopped early; a higher --patience would continue it."
    say(message)
    if job.keep_weights != "none" and not run.has_exported_model:
        warn("It kept no weights. To have them, run it again with another --out.")


def _asks_for_restart(run: RunFolder, earlier_limit: Mapping[str, Any]) -> bool:
    """Return whether the failed attempt ran out of memory, and has stored a smaller micro-batch to try next."""
    try:
        limit = read_memory_limit(run)
    except GapsumError:  # The store is down, which the ranks have reported.
        return False
    return limit != earlier_limit and bool(limit.get("restart"))


def _process_count(requested: int | None) -> int:
    """Return how many ranks to start: `--processes`, or else one for each GPU, or one on a machine without GPUs."""
    if requested == 1:
        return 1
    import torch

    gpus = torch.cuda.device_count()
    if requested and 0 < gpus < requested:
        raise GapsumError(
            f"--processes is {requested}, but this machine has {gpus} GPUs, and each process needs its own."
        )
    return requested or max(gpus, 1)
