"""`gapsum sweep`: fine-tuning over data sets, starting models, numbers of examples, seeds and a grid."""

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
from finetune.display.tables import escape_markdown
from finetune.reports.results import OutsideSystem, SweepScores
from finetune.reports.results_table import cells_csv, sweep_table, sweep_table_numbers
from finetune.reports.sweep_folder import SweepFolder
from finetune.sweeps.doubts import (
    require_comparable,
    require_same_models,
    warn_of_blind_selection,
    warn_of_missing_weights,
)
from finetune.sweeps.plan import PlannedCell, plan
from finetune.sweeps.settings import SweepSettings
from finetune.training.few_shot import settled
from finetune.training.settings import FinetuneSettings
from gapsum.commands.command import Command, as_arguments, imported_later
from gapsum.io import storage
from gapsum.io.folder import owned, require_unused
from gapsum.runtime.errors import GapsumError, JobFailedError, StoppedError
from gapsum.runtime.progress import say, warn
from gapsum.training.distributed.launch import rank_from_environment
from gapsum.training.resume import is_up_to_date
from gapsum.training.run import RunFolder

__all__ = ["COMMAND", "SweepResult", "SweepSettings", "sweep"]


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns."""

    # Mean and spread, as the command prints them.
    table: str
    # The cause for each of this call's cells that failed, by its folder inside the sweep's.
    failures: dict[str, str]
    # The paths of results.csv and report.html.
    results: str
    report: str
    # The table's rows: dataset, model, examples, the mean of each kind of ROUGE, and `intervals`.
    scores: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def sweep(settings: SweepSettings) -> SweepResult | None:
    """Run the cells that are missing in `settings.out`, and write the tables and the report.

    On Slurm or Ray they are only submitted, and there is no result yet. Nor has a dry run one.
    """
    if (place := rank_from_environment()) and place.size > 1:
        raise GapsumError("A sweep starts each cell's ranks itself. Run it as one process, with --processes.")
    if settings.on != "local":
        submit_command(settings.on, _own_command(settings), settings.profile, settings.dry_run)
        return None
    checked = {planned.stage for planned in _checked_plan(settings)}
    loaded = _datasets(settings)
    warn_of_blind_selection(settings)
    if settings.dry_run:
        cells = [] if settings.gather else plan(settings, SweepFolder(settings.out), loaded)
        print_stages([planned.stage for planned in cells if not _is_done(planned)])
        return None
    with owned(settings.out):
        folder = SweepFolder(settings.out)
        cells = plan(settings, folder, loaded)
        check_stages([planned.stage for planned in cells if planned.stage not in checked])
        require_comparable(cells, folder)
        missing = [planned.stage for planned in cells if not _is_done(planned)]
        _record(cells, folder)
        say(f"Cells: {len(cells):,}, of which {len(cells) - len(missing):,} are finished.")
        warn_of_missing_weights(cells, settings)
        if settings.gather:
            failures = {stage.name: f"It has not finished; see `gapsum logs {stage.folder}`." for stage in missing}
        else:
            failures = _run_cells([planned.stage for planned in cells], missing, folder)
            require_same_models(cells, folder)
        results = SweepScores(folder, settings.predictions, settings.encoding)
        _write_tables(results)
        _write_report(results)
        folder.complete = not failures
        folder.save()
    for note in results.notes:
        warn(note)
    table, page = (storage.join(folder.path, name) for name in ("results.csv", "report.html"))
    return SweepResult(sweep_table(results).as_text(), failures, table, page, sweep_table_numbers(results))


def _run_cells(cells: Sequence[Stage], missing: Sequence[Stage], folder: SweepFolder) -> dict[str, str]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A cell's scores are only progress here.
            return run_stages(
                folder.path, cells, missing, lambda stage, cause: folder.record_outcome(stage.name, cause)
            )
    except StoppedError:
        _write_tables(SweepScores(folder))
        raise


def _own_command(settings: SweepSettings, *, gather: bool = False) -> tuple[str, ...]:
    here = dataclasses.replace(settings, on="local", profile=None, dry_run=False, gather=gather or settings.gather)
    return ("sweep", *as_arguments(here))


def _stages(settings: SweepSettings, record: bool) -> list[Stage]:
    """For a scheduler: the cells, and then a job that gathers whatever they have finished."""
    if settings.gather:
        return []
    folder = SweepFolder(settings.out)
    there = [dataset for dataset in settings.datasets if _can_be_read(dataset, settings)]
    cells = plan(settings, folder, {dataset: _loaded(dataset, settings) for dataset in there})
    if record:
        _record(cells, folder)
    names = tuple(planned.cell.name for planned in cells)
    gathering = Stage("gather", _own_command(settings, gather=True), names, despite_failures=True)
    return [*(planned.stage for planned in cells), gathering]


def _can_be_read(dataset: str, settings: SweepSettings) -> bool:
    """In a recipe, an earlier stage may have yet to write it. Any other fault is for the cells' checks to name."""
    try:
        check_dataset(dataset, settings)
    except GapsumError:
        return False
    return True


def _is_finished(settings: SweepSettings) -> bool:
    folder = SweepFolder(settings.out)
    if settings.predictions or not folder.complete or not storage.exists(storage.join(folder.path, "report.html")):
        return False
    cells = plan(settings, folder, _datasets(settings))
    return all(planned.cell.name in folder.cells and planned.stage.is_finished() for planned in cells)


def _datasets(settings: SweepSettings) -> dict[str, Dataset]:
    return {dataset: _loaded(dataset, settings) for dataset in settings.datasets}


def _checked_plan(settings: SweepSettings) -> list[PlannedCell]:
    folder = SweepFolder(settings.out)
    if not folder.exists:
        require_unused(folder.path, "a sweep")
    for given in settings.predictions:
        OutsideSystem(given, settings.encoding)
    cells = plan(settings, folder, {})
    check_stages([planned.stage for planned in cells])
    require_comparable(cells, folder)
    for planned in cells:
        _is_done(planned)
    return cells


def _loaded(name: str, settings: SweepSettings) -> Dataset:
    dataset = load_dataset(name, settings)
    dataset = fold_dataset(dataset, settings.folds, None) if settings.folds else dataset
    dataset.announce_columns()
    count, sizes = len(dataset.splits["train"]), settings._sizes()
    if not dataset.splits["test"]:
        raise GapsumError(f"{name} has no test examples, and a sweep compares test scores. Add a test file.")
    if not count and set(sizes) != {0}:
        raise GapsumError(f"{name} has no training examples. To score its test split alone, give --examples 0.")
    if beyond := [f"{size:,}" for size in sizes if size and size > count]:
        warn(f"{name} has {count:,} training examples, so {count:,} takes the place of {' and '.join(beyond)}.")
    return dataset


def _is_done(planned: PlannedCell) -> bool:
    settings = FinetuneSettings(**planned.values)
    if not (run := RunFolder(settings.out)).has_begun:
        return False
    if is_up_to_date(run, settled(settings).steps, settings.patience):
        return True
    if (steps := run.finished_steps) is not None and not storage.exists(run.checkpoints):
        raise GapsumError(
            f"{run.path} finished with --steps {steps} and has no checkpoint to go on from. "
            "Give the same --steps, remove that folder, or choose another --out."
        )
    return False


def _record(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """Earlier commands' cells stay in the sweep if they have begun."""
    begun = {name: cell for name, cell in folder.cells.items() if RunFolder(folder.folder_of(cell)).exists}
    folder.cells = begun | {planned.cell.name: planned.cell for planned in cells}
    folder.failures = {name: cause for name, cause in folder.failures.items() if name in folder.cells}
    folder.complete = False
    folder.save()


def _write_tables(results: SweepScores) -> None:
    notes = "".join(f"\n{escape_markdown(note)}\n" for note in results.notes)
    for name, text in {
        "results.csv": cells_csv(results),
        "results.md": sweep_table(results).as_markdown() + notes,
    }.items():
        storage.write_bytes(storage.join(results.folder.path, name), text.encode(errors="replace"))


def _write_report(results: SweepScores) -> None:
    from finetune.reports.page import write_report_page
    from finetune.reports.plots import sweep_plots

    write_report_page(storage.join(results.folder.path, "report.html"), [results])
    for name, plot in sweep_plots(results).items():
        storage.write_bytes(storage.join(results.folder.path, f"{name}.png"), plot.as_bytes("png"))


def _run(settings: SweepSettings) -> None:
    if (result := sweep(settings)) is None:
        return
    print(result.table, end="", flush=True)
    say(f"Every cell is in {result.results}, and the report is {result.report}")
    if result.failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in result.failures.items())
        raise JobFailedError(f"These cells failed. The same command tries them again.{causes}")


COMMAND = Command(
    SweepSettings,
    _run,
    check=_checked_plan,
    kind="stages",
    owns_folder=True,
    finished=_is_finished,
    stages=_stages,
    costs=imported_later("finetune.costs", "sweep_costs"),
)
