"""`gapsum sweep`: fine-tunes over data sets, starting models, numbers of examples, seeds and a grid."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.jobs.cancel import withdraw_pruned
from cluster.jobs.pruning import reason_for_pruning
from cluster.jobs.stage import Stage, check_stages, print_stages
from cluster.jobs.submit import submit_command
from cluster.local.executor import require_no_scheduler_job, run_stages
from finetune.data.dataset import Dataset, check_dataset, fold_dataset, load_dataset
from finetune.reports.sweep_files import write_results
from finetune.reports.sweeps.results import OutsideSystem, SweepScores
from finetune.reports.sweeps.results_table import sweep_table, sweep_table_numbers
from finetune.reports.sweeps.sweep_folder import SweepFolder
from finetune.sweeps.cells import PlannedCell, plan_cells, require_comparable, require_same_models, starting_models
from finetune.sweeps.languages import decide_languages
from finetune.sweeps.pruning import Pruning, decide_pruning
from finetune.sweeps.repeat import sweep_values
from finetune.sweeps.settings import SweepSettings
from finetune.sweeps.stages import local_command_line, stages_in_turns
from finetune.sweeps.winners import (
    announce_winner,
    kept_winners,
    notes_on_winners,
    require_room_for_winners,
    settle_winners,
    warn_of_cells_that_cannot_compete,
)
from finetune.training.costs import finetuning_costs
from gapsum.commands.command import Command
from gapsum.commands.config_file import FromRun
from gapsum.io import storage
from gapsum.io.folder import own_folder, require_unused_folder
from gapsum.model.checkpoints.copies import keep_copy
from gapsum.runtime.errors import GapsumError, JobFailedError, StoppedError
from gapsum.runtime.progress import say, warn
from gapsum.training.costs import Cost, PlannedOutputs
from gapsum.training.distributed.launch import rank_from_environment
from gapsum.training.run import RunFolder

__all__ = ["COMMAND", "SweepResult", "SweepSettings", "sweep"]


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns."""

    # The table of means and spreads, as the command prints it below the verdict.
    table: str
    # The cause for each of this call's cells that failed, by its folder inside the sweep's.
    failures: dict[str, str]
    # The paths of results.csv and report.html.
    results: str
    report: str
    # The table's rows: dataset, model, examples, the mean of each kind of ROUGE, `intervals` and the costs.
    scores: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # The sentences that say which model wins.
    verdict: str = ""
    # The folder with the best model of each data set that has one, by the data set's name in the table.
    winners: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        """Return what the command prints."""
        return f"{self.verdict}\n{self.table}"


def sweep(settings: SweepSettings) -> SweepResult | None:
    """Run the cells that are missing in `settings.out`, and write the tables and the report.

    Return None for a dry run, and on Slurm or Ray, where the cells are only submitted.
    """
    rank_info = rank_from_environment()
    if rank_info and rank_info.size > 1:
        raise GapsumError("A sweep starts each cell's ranks itself. Run it as one process, with --processes.")
    if settings.on != "local":
        line = local_command_line(settings)
        submit_command(settings.on, line, settings.profile, dry_run=settings.dry_run, at_once=settings.at_once)
        return None
    if settings.prune_after and not settings.dry_run:
        _prune_queued_cells(settings, settings.prune_after)
        return None

    # The cells are checked before the data sets are prepared, which may take long and may change the cells' sizes.
    checked_stages = {planned.stage for planned in _check(settings)}
    if not settings.dry_run:
        for model in starting_models(settings):
            keep_copy(model, settings.out)
    datasets = _load_datasets(settings)
    if settings.dry_run:
        if settings._runs_cells:
            folder = SweepFolder(settings.out)
            cells = plan_cells(settings, folder, datasets)
            _warn_if_validation_cannot_choose(cells, folder, settings, datasets)
            _print_cells(cells, settings)
        return None

    with own_folder(settings.out):
        folder = SweepFolder(settings.out)
        cells = plan_cells(settings, folder, datasets)
        check_stages([planned.stage for planned in cells if planned.stage not in checked_stages])
        require_comparable(cells, folder)
        missing = [planned for planned in cells if not planned.is_done()]
        decide_languages(cells, folder, datasets)
        _record_cells(cells, folder)
        say(f"Cells: {len(cells):,}, of which {len(cells) - len(missing):,} are finished.")
        _warn_of_missing_weights(cells, settings)
        _warn_if_validation_cannot_choose(missing, folder, settings, datasets)

        failures = {}
        if not settings.gather:
            settle_winners(folder, settings.keep_weights)
            failures = _run_cells(cells, missing, folder, settings)
            require_same_models(cells, folder)
        for planned in missing:
            stage = planned.stage
            if not (stage.name in failures or planned.is_done() or stage.reason_to_skip()):
                failures[stage.name] = f"It has not finished; see `gapsum logs {stage.folder}`."
        settle_winners(folder, settings.keep_weights)

        results = SweepScores(folder, settings.predictions, settings.encoding)
        if settings.keep_weights != "none" or kept_winners(folder):
            results.notes += notes_on_winners(results)
        verdict = write_results(results)
        folder.complete = not failures
        folder.save()

    for note in results.notes:
        warn(note)
    return SweepResult(
        table=sweep_table(results).as_text(),
        failures=failures,
        results=storage.join(folder.path, "results.csv"),
        report=storage.join(folder.path, "report.html"),
        scores=sweep_table_numbers(results),
        verdict=verdict.as_text(),
        winners=kept_winners(folder),
    )


def _check(settings: SweepSettings) -> list[PlannedCell]:
    """Raise if any cell cannot run or cannot join the sweep, and return the cells. No data set is prepared."""
    folder = SweepFolder(settings.out)
    if not folder.exists:
        require_unused_folder(folder.path, "a sweep")
    for predictions in settings.predictions:
        OutsideSystem(predictions, settings.encoding)
    cells = plan_cells(settings, folder, {})
    check_stages([planned.stage for planned in cells])
    require_comparable(cells, folder)
    if settings.keep_weights != "none":
        require_room_for_winners(cells, folder)
    for planned in cells:
        planned.is_done()  # This raises for a cell that cannot be extended.
    return cells


def _load_datasets(settings: SweepSettings) -> dict[str, Dataset]:
    return {name: _load_dataset(name, settings) for name in settings.datasets}


def _load_dataset(name: str, settings: SweepSettings) -> Dataset:
    """Prepare and return one of the data sets. Raise if it lacks a split that the sweep needs."""
    dataset = load_dataset(name, settings)
    if settings.folds:
        dataset = fold_dataset(dataset, settings.folds, None)
    dataset.announce_columns()
    count, sizes = len(dataset.splits["train"]), settings._sizes()
    if not dataset.splits["test"]:
        raise GapsumError(f"{name} has no test examples, and a sweep compares test scores. Add a test file.")
    if not count and set(sizes) != {0}:
        raise GapsumError(f"{name} has no training examples. To score its test split alone, give --examples 0.")
    if too_large := [f"{size:,}" for size in sizes if size and size > count]:
        warn(f"{name} has {count:,} training examples, so {count:,} takes the place of {' and '.join(too_large)}.")
    return dataset


def _warn_if_validation_cannot_choose(
    cells: Sequence[PlannedCell], folder: SweepFolder, settings: SweepSettings, datasets: Mapping[str, Dataset]
) -> None:
    """Warn before any cell starts if validation will not be able to choose a grid point or a winner."""
    if not settings._runs_cells:
        return
    without_split = [name for name, dataset in datasets.items() if not dataset.splits["validation"]]
    if settings.grid and not settings.folds and (without_split or not settings._validates):
        warn("Nothing is validated, so no grid point can be chosen. results.csv will have the test scores of each.")
    if settings.keep_weights == "best":
        warn_of_cells_that_cannot_compete(cells, folder, without_split)


def _warn_of_missing_weights(cells: Sequence[PlannedCell], settings: SweepSettings) -> None:
    """Warn if `--keep-weights` asks for weights that finished cells did not keep."""
    if settings.keep_weights in ("best", "none"):
        return
    runs = (RunFolder(planned.values["out"]) for planned in cells)
    if paths := [run.path for run in runs if run.is_finished and not run.has_exported_model]:
        warn(f"{len(paths):,} finished cell(s) kept no weights, such as {paths[0]}. Remove a cell's folder to redo it.")


def _record_cells(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """Write the cells to `sweep.json`. The cells of earlier commands stay if they have begun or were pruned."""
    paths = {name: folder.folder_of(cell) for name, cell in folder.cells.items()}
    earlier = {
        name: folder.cells[name] for name, path in paths.items() if RunFolder(path).exists or reason_for_pruning(path)
    }
    folder.cells = earlier | {planned.cell.name: planned.cell for planned in cells}
    folder.failures = {name: cause for name, cause in folder.failures.items() if name in folder.cells}
    folder.complete = False
    folder.save()


def _print_cells(cells: Sequence[PlannedCell], settings: SweepSettings) -> None:
    """Print the cells that would run, for a dry run."""
    pruning = decide_pruning(cells, settings)
    print_stages([each.stage for each in cells if each.cell.name not in pruning.pruned and not each.is_done()])
    if pruning.undecided:
        print(f"# {_describe_undecided(pruning)}")


def _describe_undecided(pruning: Pruning) -> str:
    return f"{len(pruning.undecided):,} of the cells run only if earlier seeds do not rule out their grid points."


def _run_cells(
    cells: Sequence[PlannedCell], missing: Sequence[PlannedCell], folder: SweepFolder, settings: SweepSettings
) -> dict[str, str]:
    """Run the missing cells here, and return the cause for each that failed. A stop still writes the tables."""
    seeds = list(dict.fromkeys(settings.seeds))
    last_cell_by_seed = {each.cell.seed: each.cell.name for each in missing if each.cell.seed is not None}
    ended_seeds_after = {name: seeds.index(seed) + 1 for seed, name in last_cell_by_seed.items()}

    def end_cell(stage: Stage, cause: str | None) -> None:
        folder.record_outcome(stage.name, cause)
        if stage.name in ended_seeds_after:
            decide_pruning(cells, settings, ended_seeds_after[stage.name]).mark(cells)

    require_no_scheduler_job(folder.path)
    decide_pruning(cells, settings).mark(cells)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A cell's scores are only progress here.
            return run_stages(folder.path, [each.stage for each in cells], [each.stage for each in missing], end_cell)
    except StoppedError:
        write_results(SweepScores(folder), tables_only=True)
        raise


# What schedulers and `gapsum plan` ask


def _stages(settings: SweepSettings, record: bool) -> list[Stage]:
    """Return the stages for a scheduler: the cells, and then a job that gathers whatever they have finished."""
    if not settings._runs_cells:
        return []
    folder = SweepFolder(settings.out)
    datasets = {name: _load_dataset(name, settings) for name in settings.datasets if _can_be_read(name, settings)}
    cells = plan_cells(settings, folder, datasets)
    pruning = decide_pruning(cells, settings)
    if record:
        _warn_if_validation_cannot_choose(cells, folder, settings, datasets)
        decide_languages(cells, folder, datasets)
        _record_cells(cells, folder)
        pruning.mark(cells)
        settle_winners(folder, settings.keep_weights)
    else:  # A pruned cell is recorded for `gapsum status`, and is not queued.
        cells = [planned for planned in cells if planned.cell.name not in pruning.pruned]
    return stages_in_turns(cells, pruning, settings)


def _prune_queued_cells(settings: SweepSettings, ended_seeds: int) -> None:
    """Prune the cells that the first seeds rule out, and take them out of the scheduler's queue."""
    folder = SweepFolder(settings.out)
    if not folder.exists:
        raise GapsumError(f"{folder.path} is not a sweep, so it has no cells to prune. Leave out --prune-after.")
    cells = plan_cells(settings, folder, _load_datasets(settings))
    pruning = decide_pruning(cells, settings, ended_seeds)
    pruning.mark(cells)
    for name, reason in pruning.pruned.items():
        say(f"{name} is pruned. {reason}")
    withdraw_pruned(folder.path)


def _can_be_read(dataset: str, settings: SweepSettings) -> bool:
    """Return whether a data set is there. In a recipe, an earlier stage may have yet to write it."""
    try:
        check_dataset(dataset, settings)
    except GapsumError:  # The cells' own checks name any other fault.
        return False
    return True


def _is_finished(settings: SweepSettings) -> bool:
    folder = SweepFolder(settings.out)
    if settings.predictions or not folder.complete or not storage.exists(storage.join(folder.path, "report.html")):
        return False
    cells = plan_cells(settings, folder, _load_datasets(settings))
    pruned = decide_pruning(cells, settings).pruned
    return all(
        planned.cell.name in folder.cells and (planned.cell.name in pruned or planned.stage.is_finished())
        for planned in cells
    )


def _costs(settings: SweepSettings, planned: PlannedOutputs) -> list[Cost]:
    """Return the costs of all the runs of a sweep, but for those that are already pruned."""
    cells = plan_cells(settings, SweepFolder(settings.out), {})
    pruning = decide_pruning(cells, settings)
    cells = [cell for cell in cells if cell.cell.name not in pruning.pruned]
    costs = [cost for cell in cells for cost in finetuning_costs(cell.settings, planned)]
    if pruning.undecided:
        assumption = f"{costs[-1].assumption} {_describe_undecided(pruning)} All are counted."
        costs = [dataclasses.replace(cost, assumption=assumption) for cost in costs]
    return costs


# The command line


def _sweep_and_print(settings: SweepSettings) -> None:
    result = sweep(settings)
    if result is None:
        return
    print(result, end="", flush=True)
    for path in result.winners.values():
        announce_winner(path)
    say(f"Every cell is in {result.results}, and the report is {result.report}")
    if result.failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in result.failures.items())
        raise JobFailedError(f"These cells failed. The same command tries them again.{causes}")


COMMAND = Command(
    SweepSettings,
    _sweep_and_print,
    check=_check,
    starting_models=starting_models,
    kind="stages",
    owns_folder=True,
    finished=_is_finished,
    stages=_stages,
    from_run=FromRun("finetune", sweep_values),
    costs=_costs,
)
