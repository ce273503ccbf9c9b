"""What would make a sweep's results mislead."""

from collections.abc import Sequence

from finetune.models.settings import DecodingSettings
from finetune.reports.sweep_folder import SweepFolder
from finetune.sweeps.plan import PlannedCell
from finetune.sweeps.settings import SweepSettings
from gapsum.commands.settings import specs_of
from gapsum.io.folder import require_same
from gapsum.runtime.batching import grouped
from gapsum.runtime.progress import warn
from gapsum.training.resume import require_same_start_model
from gapsum.training.run import RunFolder


def warn_of_blind_selection(settings: SweepSettings) -> None:
    decoding = {spec.name for spec in specs_of(DecodingSettings)} - {"input_tokens", "prefix"}
    if settings.grid and (settings.folds or 0 in (settings.validation_size, settings.validation_examples)):
        warn("Nothing is validated, so no grid point can be chosen. results.csv will have the test scores of each.")
    elif settings.select_by == "loss" and (blind := sorted(decoding & settings._grid_points()[0].keys())):
        warn(f"The validation loss cannot choose among values of {blind[0]}. Give --select-by rouge.")


def warn_of_missing_weights(cells: Sequence[PlannedCell], settings: SweepSettings) -> None:
    if settings.keep_weights != "none":
        runs = (RunFolder(planned.values["out"]) for planned in cells)
        if bare := [run.path for run in runs if run.config.get("exported") is False]:
            warn(
                f"{len(bare):,} finished cell(s) kept no weights, such as {bare[0]}. Remove a cell's folder to redo it."
            )


def require_same_models(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """All cells that bear the name of one of these cells' models must have begun from that model as it is now."""
    models = {planned.cell.model for planned in cells}
    for cell in folder.cells.values():
        if cell.model in models:
            require_same_start_model(RunFolder(folder.folder_of(cell)))


def require_comparable(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """New cells must not join a curve whose finished points had other settings."""
    require_same_models(cells, folder)
    curves = grouped((planned.cell for planned in cells), lambda cell: (cell.dataset, cell.model))
    for earlier in folder.cells.values():
        for cell in curves.get((earlier.dataset, earlier.model), ()):
            shared = earlier.shared
            differs = any(shared.get(name, value) != value for name, value in cell.shared.items())
            if differs and RunFolder(folder.folder_of(earlier)).is_finished:
                require_same(folder.folder_of(earlier), shared, cell.shared)
