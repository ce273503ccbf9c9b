"""Turns a sweep's settings into its cells, and checks that their scores can be compared."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from cluster.jobs.stage import Stage
from finetune.data.dataset import Dataset, SplitSettings
from finetune.data.split_rules import resolve_split_rules
from finetune.models.settings import DecodingSettings
from finetune.reports.sweeps.sweep_folder import Cell, SweepFolder
from finetune.sweeps.settings import MODEL_SPECIFIC, SCRATCH, SweepSettings, is_decoder_only
from finetune.training.plan import resolve
from finetune.training.presets import VALIDATION_EXAMPLES
from finetune.training.settings import FinetuneOptions, FinetuneSettings
from gapsum.commands.command import values_to_arguments
from gapsum.commands.settings import flag_of, setting_specs
from gapsum.io import storage
from gapsum.io.folder import require_same_settings
from gapsum.io.formats import SPLIT_RULES
from gapsum.io.models.model_source import canonical_path
from gapsum.labelled.catalog import find_known_dataset, short_name
from gapsum.model.checkpoints.copies import copy_or_original
from gapsum.model.checkpoints.source import find_checkpoint_source, run_and_step, step_name
from gapsum.runtime.batching import group_by
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.training.defaults import is_given
from gapsum.training.resume import is_up_to_date, require_same_start_model
from gapsum.training.run import RunFolder

# The settings that decide a cell's result, beside its seed.
_DECIDING = [spec.name for spec in setting_specs(FinetuneOptions) if not spec.rules.may_change and spec.name != "seed"]
# A model's scores depend on these even if it is not trained.
_DECIDING_WITHOUT_TRAINING = {
    *(field.name for settings in (DecodingSettings, SplitSettings) for field in dataclasses.fields(settings)),
    *(name for specific in MODEL_SPECIFIC for name in specific.settings),
    *("preset", "folds", "test_examples", "limited_recall", "system", "sentence_layers", "interval_segments"),
    *("support", "checker", "cut"),
}
_ONLY_FOR_TRAINING = {
    *_DECIDING,
    "steps",
    "epochs",
    "validate_every",
    "validation_examples",
} - _DECIDING_WITHOUT_TRAINING


@dataclasses.dataclass(frozen=True)
class PlannedCell:
    """One cell of a sweep, with the flags of the `gapsum finetune` that runs it."""

    cell: Cell
    # The cell's own settings and those that the user gave. `gapsum finetune` resolves the rest.
    values: Mapping[str, Any]

    @property
    def settings(self) -> FinetuneSettings:
        """Return the checked settings of the cell's run."""
        return FinetuneSettings(**self.values)

    @property
    def stage(self) -> Stage:
        """Return the cell as a stage for an executor."""
        return Stage(self.cell.name, ("finetune", *values_to_arguments(FinetuneSettings, self.values)), family="cells")

    def is_done(self) -> bool:
        """Return whether the cell's run has nothing left to do. Raise if it has, but cannot be extended."""
        settings = self.settings
        run = RunFolder(settings.out)
        if not run.has_begun:
            return False
        if is_up_to_date(run, resolve(settings).settings.steps, settings.patience):
            return True
        if run.is_finished and not storage.exists(run.checkpoints):
            raise GapsumError(
                f"{run.path} finished with --steps {run.finished_steps} and has no checkpoint to go on from. "
                "Give the same --steps, remove that folder, or choose another --out."
            )
        return False


def plan_cells(settings: SweepSettings, folder: SweepFolder, loaded: Mapping[str, Dataset]) -> list[PlannedCell]:
    """Return the cells in the order in which they run. For a `loaded` data set, no size exceeds its training split.

    All sizes get their first seed before any gets its second, so that a sweep which is cut short has whole curves.
    """
    options = settings._options_for_cells()
    split_rules = resolve_split_rules(settings)
    if split_rules != SPLIT_RULES:  # All cells are tested on the same documents.
        options["split_rules"] = split_rules
    points = settings._grid_points()
    cut_by_dataset, compared_by_dataset = _cut_by_dataset(folder), _compared_examples_by_dataset(folder)
    validated = [(options | point).get("validation_examples", VALIDATION_EXAMPLES) for point in points]

    inits = [
        None if model == SCRATCH else canonical_path(copy_or_original(model, folder.path)) for model in settings.init
    ]
    withheld = _withheld_settings(inits, options.keys() | points[0].keys())

    # `options` lacks a flag that is given its usual value, but the usual dropout is not a decoder-only model's.
    given_dropout = {"dropout": settings.dropout} if is_given(settings.dropout) else {}
    options_by_init = {
        init: options | given_dropout if given_dropout and is_decoder_only(init) else options for init in inits
    }

    cells: dict[str, PlannedCell] = {}
    for seed, dataset, init, size, point in itertools.product(
        settings.seeds, settings.datasets, inits, settings._sizes(), points
    ):
        source = canonical_dataset(dataset)
        values, grid, shared = _values_of_cell(options_by_init[init], point, withheld[init], trains=size != 0)
        if dataset in loaded:
            shared["dataset_fingerprint"] = loaded[dataset].fingerprint
            if size:
                size = min(size, len(loaded[dataset].splits["train"]))
        cell = Cell(
            dataset=folder.label(folder.datasets, source, short_name(dataset)),
            model=folder.model_label(init or "", _model_name(init)),
            examples=size,
            seed=None if size == 0 else seed,
            grid=grid,
            shared=shared,
        )
        if cut_by_dataset.get(cell.dataset) and not find_known_dataset(dataset):
            values.setdefault("cut", True)
        compared = 0 if settings.folds else compared_by_dataset.get(cell.dataset, max(validated))
        values["compare_examples"] = compared or None
        # With --cap-validation, a cell without examples has no labels to choose its grid point by.
        values["score_validation"] = size != 0 or bool(settings.folds or (compared and not settings.cap_validation))
        values.update(dataset=source, init=init, examples=size, seed=cell.seed or 0, out=folder.folder_of(cell))
        cells.setdefault(cell.name, PlannedCell(cell, values))
    return list(cells.values())


def _withheld_settings(inits: Sequence[str | None], given: set[str]) -> dict[str | None, set[str]]:
    """Return for each model the `given` settings that are for other models. Raise for one that no model gets."""
    withheld: dict[str | None, set[str]] = {init: set() for init in inits}
    for specific in MODEL_SPECIFIC:
        if not (names := given.intersection(specific.settings)):
            continue
        others = [init for init in withheld if not specific.applies_to(init)]
        if len(others) == len(withheld):
            raise GapsumError(
                f"{flag_of(min(names))} is for {specific.models}. "
                f"Add {specific.example} to --init, or leave the flag out."
            )
        for init in others:
            withheld[init] |= names
    return withheld


def _values_of_cell(
    options: dict[str, Any], point: dict[str, Any], withheld: set[str], *, trains: bool
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return a cell's flags, and for `sweep.json` those of its grid point and those that its whole curve shares."""
    values: dict[str, Any] = options | point | dict.fromkeys(withheld)
    if values.get("tokenizer"):
        values["tokenizer"] = canonical_path(values["tokenizer"])
    grid = {name: values[name] for name in point if values[name] is not None}
    shared = {name: values.get(name) for name in _DECIDING if name not in point}

    if not trains:  # So that one untrained cell serves all grid points that differ only in training.
        grid = {name: value for name, value in grid.items() if name in _DECIDING_WITHOUT_TRAINING}
        shared = {name: value for name, value in shared.items() if name in _DECIDING_WITHOUT_TRAINING}
        unused = _ONLY_FOR_TRAINING | (point.keys() - _DECIDING_WITHOUT_TRAINING)
        values = {name: value for name, value in values.items() if name not in unused}

    # These two flags are given for the cells that clean their references, and the other cells would refuse them.
    if ("clean_references" in point or options.get("clean_references")) and not values.get("clean_references"):
        values.pop("min_support", None)
        if not values.get("support"):
            values.pop("checker", None)
    return values, grid, shared


def _cut_by_dataset(folder: SweepFolder) -> dict[str, bool]:
    """Return the `--cut` of the first cell of each data set that has begun. Later cells are tested in the same way."""
    cut_by_dataset: dict[str, bool] = {}
    for cell in folder.cells.values():
        if cell.dataset not in cut_by_dataset and (run := RunFolder(folder.folder_of(cell))).has_begun:
            cut_by_dataset[cell.dataset] = run.identity["cut"]
    return cut_by_dataset


def _compared_examples_by_dataset(folder: SweepFolder) -> dict[str, int]:
    """Return on how many validation examples each data set's cells are compared, where a cell has settled that."""
    counts: dict[str, int] = {}
    for cell in folder.cells.values():
        if cell.dataset in counts or not (run := RunFolder(folder.folder_of(cell))).has_begun:
            continue
        count = run.settings.get("compare_examples") or run.comparison_scores.get("count")
        if count and not run.settings.get("folds"):
            counts[cell.dataset] = count
    return counts


def canonical_dataset(dataset: str) -> str:
    """Return a name for a data set that means the same from any working folder."""
    if (known := find_known_dataset(dataset)) is None:
        return canonical_path(dataset)
    _, _, path = dataset.partition("=")
    return f"{known.name}={canonical_path(path)}" if path else known.name


def _model_name(init: str | None) -> str:
    """Return the name of a model in the sweep's tables. That of a checkpoint or a snapshot has its run and its step."""
    if init is None:
        return SCRATCH
    if origin := run_and_step(init):
        return step_name(*origin)
    return init.removesuffix("/model").rpartition("/")[2]


def starting_models(settings: SweepSettings) -> list[str]:
    """Return the models from which no cell has begun. The sweep copies those of them that are checkpoints."""
    if not settings._runs_cells:
        return []
    begun = _models_of_begun_cells(SweepFolder(settings.out))
    return [model for model in settings.init if model != SCRATCH and canonical_path(model) not in begun]


def _models_of_begun_cells(folder: SweepFolder) -> set[str]:
    labels: set[str] = set()
    for cell in folder.cells.values():
        if cell.model not in labels and RunFolder(folder.folder_of(cell)).has_begun:
            labels.add(cell.model)
    return {folder.models[label] for label in labels}


def _require_no_extended_model(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """Raise if a new cell would take a checkpoint of a run whose finished model the earlier cells began from."""
    for init in _models_of_begun_cells(folder):
        source = find_checkpoint_source(init) if init else None
        if source is None or source.step is not None:
            continue
        runs = (RunFolder(planned.values["out"]) for planned in cells if planned.values["init"] == init)
        if not all(run.has_begun for run in runs):
            raise MissingInputError(
                f"{init} is being extended, and cells of this sweep began from its earlier model. "
                "To add its newer weights, name one of its checkpoints.",
                init,
            )


def require_same_models(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """Raise if the starting model of any of these cells has changed since a cell of the sweep began from it."""
    models = {planned.cell.model for planned in cells}
    for cell in folder.cells.values():
        if cell.model in models:
            require_same_start_model(RunFolder(folder.folder_of(cell)))


def require_comparable(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """Raise if new cells would join a curve whose finished cells had other settings or another starting model."""
    require_same_models(cells, folder)
    _require_no_extended_model(cells, folder)
    curves = group_by((planned.cell for planned in cells), lambda cell: (cell.dataset, cell.model))
    for earlier in folder.cells.values():
        for cell in curves.get((earlier.dataset, earlier.model), ()):
            differs = any(earlier.shared.get(name, value) != value for name, value in cell.shared.items())
            if differs and RunFolder(folder.folder_of(earlier)).is_finished:
                require_same_settings(folder.folder_of(earlier), earlier.shared, cell.shared)
