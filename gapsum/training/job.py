"""From a training command to its ranks. Needs no torch until there is work to do."""

import gc
from collections.abc import Mapping
from typing import Any

from gapsum.commands.command import as_arguments
from gapsum.runtime.errors import AlreadyReportedError, GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.training.description import JobDescription
from gapsum.training.distributed.launch import RankInfo, exit_when_launcher_dies, rank_from_environment, start_ranks
from gapsum.training.resume import is_up_to_date
from gapsum.training.run import RunFolder
from gapsum.training.tuning.micro_batch import read_memory_limit


class TrainingJob(JobDescription):
    def run(self) -> RunFolder:
        """Train, in this process or in ranks that it starts, unless the run is finished."""
        exit_when_launcher_dies()
        run, place = self.checked_folder(), rank_from_environment()
        if is_up_to_date(run, self.settings.steps, self.patience):
            if place is None or place.rank == 0:
                self._say_finished(run)
            return run
        while True:
            limit = read_memory_limit(run)
            try:
                self._train(place)
                break
            except GapsumError as error:
                # One rank of several cannot start the others; their launcher or the scheduler does.
                if (place and place.size > 1) or not _asks_for_restart(run, limit):
                    raise
                if not isinstance(error, AlreadyReportedError):
                    warn(str(error))
            gc.collect()  # The failed attempt's tensors are in cycles.
        run.reload()
        return run

    def _train(self, place: RankInfo | None) -> None:
        if place is None and (processes := _process_count(self.settings.processes)) > 1:
            start_ranks([self.command, *as_arguments(self.settings)], processes)
        else:
            from gapsum.training.rank import train_as_rank

            train_as_rank(self, place or RankInfo())

    def _say_finished(self, run: RunFolder) -> None:
        step = run.config["finished_steps"]
        early = " It stopped early; a higher --patience would take it on." if step < self.settings.steps else ""
        say(f"{run.path} is finished, at step {step:,}.{early}")
        if self.keep_weights != "none" and not run.has_exported_model:
            warn("It kept no weights. To have them, run it again with another --out.")


def _asks_for_restart(run: RunFolder, earlier_limit: Mapping[str, Any]) -> bool:
    try:
        limit = read_memory_limit(run)
    except GapsumError:  # The store is down, which the ranks have said.
        return False
    return limit != earlier_limit and bool(limit.get("restart"))


def _process_count(asked: int | None) -> int:
    if asked == 1:
        return 1
    import torch

    gpus = torch.cuda.device_count()
    if asked and 0 < gpus < asked:
        raise GapsumError(f"--processes is {asked}, but this machine has {gpus} GPUs, and each process needs its own.")
    return asked or max(gpus, 1)
