"""Arranges a sweep's cells as stages for a scheduler, with the jobs that run between them and after them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cluster.jobs.stage import Stage
from finetune.sweeps.cells import PlannedCell
from finetune.sweeps.pruning import Pruning
from finetune.sweeps.settings import SweepSettings
from gapsum.commands.command import settings_to_arguments
from gapsum.runtime.batching import group_by
from gapsum.training.run import RunFolder


def local_command_line(settings: SweepSettings, **changes: Any) -> tuple[str, ...]:
    """Return the command line that runs this sweep on whichever machine it is given to."""
    local = dataclasses.replace(settings, on="local", profile=None, at_once=None, dry_run=False, **changes)
    return ("sweep", *settings_to_arguments(local))


def stages_in_turns(cells: Sequence[PlannedCell], pruning: Pruning, settings: SweepSettings) -> list[Stage]:
    """Return the cells that are sure to run, each undecided seed behind a job that prunes it, and last `gather`."""
    stages: list[Stage] = []

    def add_job_after_all(name: str, **flags: Any) -> None:
        earlier = tuple(stage.name for stage in stages)
        stages.append(Stage(name, local_command_line(settings, **flags), earlier, despite_failures=True))

    # Stopped cells go first, so that their checkpoints do not lie beside those of cells that begin.
    ordered = sorted(cells, key=lambda planned: not RunFolder(planned.values["out"]).has_begun)
    by_awaited_seeds = group_by(ordered, lambda planned: pruning.undecided.get(planned.cell.name, 0))
    stages += [planned.stage for planned in by_awaited_seeds.pop(0, ())]
    for seeds, cells_of_seed in sorted(by_awaited_seeds.items()):
        add_job_after_all(f"prune-{seeds}", prune_after=seeds)
        stages += [dataclasses.replace(planned.stage, after=(f"prune-{seeds}",)) for planned in cells_of_seed]
    add_job_after_all("gather", gather=True)
    return stages
