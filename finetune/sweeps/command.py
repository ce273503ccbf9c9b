"""`gapsum sweep`: fine-tunes over data sets, starting models, numbers of examples, seeds and a grid."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cluster.jobs.stage import Stage, check_stages, print_stages
from cluster.jobs.submit import submit_command
from cluster.local.executor import run_stages
from finetune.data.dataset import Dataset, check_dataset, fold_dataset, load_dataset
from finetune.models.settings import DecodingSettings
from finetune.reports.results import OutsideSystem, SweepScores
from finetune.reports.results_table import sweep_table, sweep_table_numbers
from finetune.reports.sweep_files import write_results
from finetune.reports.sweep_folder import SweepFolder
from finetune.sweeps.cells import PlannedCell, plan_cells, require_comparable, require_same_models, starting_models
from finetune.sweeps.languages import decide_languages
from finetune.sweeps.settings import SweepSettings
from finetune.training.costs import finetuning_costs
from finetune.training.repeat import sweep_values
from gapsum.commands.command import Command, settings_to_arguments
from gapsum.commands.config_file import FromRun
from gapsum.commands.settings import setting_specs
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
        submit_command(settings.on, _local_command_line(settings), settings.profile, settings.dry_run)
        return None

    # The cells are checked before the data sets are prepared, which may take long and may change the cells' sizes.
    checked_stages = {planned.stage for planned in _check(settings)}
    if not settings.dry_run:
        for model in starting_models(settings):
            keep_copy(model, settings.out)
    datasets = _load_datasets(settings)
    _warn_if_validation_cannot_choose(settings)
    if settings.dry_run:
        cells = [] if settings.gather else plan_cells(settings, SweepFolder(settings.out), datasets)
        print_stages([planned.stage for planned in cells if not planned.is_done()])
        return None

    with own_folder(settings.out):
        folder = SweepFolder(settings.out)
        cells = plan_cells(settings, folder, datasets)
        check_stages([planned.stage for planned in cells if planned.stage not in checked_stages])
        require_comparable(cells, folder)
        missing = [planned.stage for planned in cells if not planned.is_done()]
        decide_languages(cells, folder, datasets)
        _record_cells(cells, folder)
        say(f"Cells: {len(cells):,}, of which {len(cells) - len(missing):,} are finished.")
        _warn_of_missing_weights(cells, settings)

        if settings.gather:
            failures = {stage.name: f"It has not finished; see `gapsum logs {stage.folder}`." for stage in missing}
        else:
            failures = _run_cells([planned.stage for planned in cells], missing, folder)
            require_same_models(cells, folder)

        results = SweepScores(folder, settings.predictions, settings.encoding)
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


def _warn_if_validation_cannot_choose(settings: SweepSettings) -> None:
    """Warn if nothing is validated, or if `--grid` varies a decoding option that the validation loss cannot see."""
    if settings.grid and (settings.folds or 0 in (settings.validation_size, settings.validation_examples)):
        warn("Nothing is validated, so no grid point can be chosen. results.csv will have the test scores of each.")
    elif settings.select_by == "loss":
        unseen_by_loss = {spec.name for spec in setting_specs(DecodingSettings)} - {"input_tokens", "prefix"}
        if varied := sorted(unseen_by_loss.intersection(settings._grid_points()[0])):
            warn(f"The validation loss cannot choose among values of {varied[0]}. Give --select-by rouge.")


def _warn_of_missing_weights(cells: Sequence[PlannedCell], settings: SweepSettings) -> None:
    """Warn if `--keep-weights` asks for weights that finished cells did not keep."""
    if settings.keep_weights == "none":
        return
    runs = (RunFolder(planned.values["out"]) for planned in cells)
    if paths := [run.path for run in runs if run.is_finished and not run.has_exported_model]:
        warn(f"{len(paths):,} finished cell(s) kept no weights, such as {paths[0]}. Remove a cell's folder to redo it.")


def _record_cells(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """Write the cells to `sweep.json`. The cells of earlier commands stay in the sweep if they have begun."""
    begun = {name: cell for name, cell in folder.cells.items() if RunFolder(folder.folder_of(cell)).exists}
    folder.cells = begun | {planned.cell.name: planned.cell for planned in cells}
    folder.failures = {name: cause for name, cause in folder.failures.items() if name in folder.cells}
    folder.complete = False
    folder.save()


def _run_cells(cells: Sequence[Stage], missing: Sequence[Stage], folder: SweepFolder) -> dict[str, str]:
    """Run the missing cells here, and return the cause for each that failed. A stop still writes the tables."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A cell's scores are only progress here.
            return run_stages(
                folder.path, cells, missing, lambda stage, cause: folder.record_outcome(stage.name, cause)
            )
    except StoppedError:
        write_results(SweepScores(folder), tables_only=True)
        raise


# What schedulers and `gapsum plan` ask


def _local_command_line(settings: SweepSettings) -> tuple[str, ...]:
    """Return the command line that runs this sweep on whichever machine it is given to."""
    return ("sweep", *settings_to_arguments(dataclasses.replace(settings, on="local", profile=None, dry_run=False)))


def _stages(settings: SweepSettings, record: bool) -> list[Stage]:
    """Return the stages for a scheduler: the cells, and then a job that gathers whatever they have finished."""
    if settings.gather:
        return []
    folder = SweepFolder(settings.out)
    datasets = {name: _load_dataset(name, settings) for name in settings.datasets if _can_be_read(name, settings)}
    cells = plan_cells(settings, folder, datasets)
    if record:
        decide_languages(cells, folder, datasets)
        _record_cells(cells, folder)
    gather_line = _local_command_line(dataclasses.replace(settings, gather=True))
    cell_names = tuple(planned.cell.name for planned in cells)
    return [*(planned.stage for planned in cells), Stage("gather", gather_line, cell_names, despite_failures=True)]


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
    return all(planned.cell.name in folder.cells and planned.stage.is_finished() for planned in cells)


def _costs(settings: SweepSettings, planned: PlannedOutputs) -> list[Cost]:
    """Return the costs of all the runs of a sweep."""
    cells = plan_cells(settings, SweepFolder(settings.out), {})
    return [cost for cell in cells for cost in finetuning_costs(cell.settings, planned)]


# The command line


def _sweep_and_print(settings: SweepSettings) -> None:
    result = sweep(settings)
    if result is None:
        return
    print(result, end="", flush=True)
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
